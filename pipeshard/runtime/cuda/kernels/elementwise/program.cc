#include "pipeshard/runtime/cuda/kernels/elementwise/program.h"

#include <algorithm>
#include <array>

#include "pipeshard/base/numeric.h"
#include "pipeshard/base/shape.h"
#include "pipeshard/runtime/cuda/kernels/elementwise/cache.h"
#include "pipeshard/runtime/cuda/kernels/elementwise/prelude.h"
#include "pipeshard/runtime/cuda/kernels/families.h"

namespace pipeshard::cuda {
namespace {

constexpr const char* kName = "elementwise";
constexpr size_t kMaxArguments = 32764 / sizeof(uint64_t);  // CUDA's limit is in bytes.
// A few times as many as run at once, so that the last to finish leave little idle.
constexpr int64_t kBlocksPerMultiprocessor = 32;

class Program : public CudaKernel {
 public:
  // Without a kernel, it does nothing.
  Program() = default;
  Program(const proto::Kernel& description, cudaKernel_t kernel, std::vector<uint64_t> numbers,
          unsigned blocks)
      : kernel_(kernel), numbers_(std::move(numbers)), blocks_(blocks) {
    views_.assign(description.inputs().begin(), description.inputs().end());
    views_.insert(views_.end(), description.outputs().begin(), description.outputs().end());
  }

  absl::Status Launch(const KernelArguments& arguments) const override {
    if (kernel_ == nullptr) return absl::OkStatus();
    std::array<std::byte*, kMaxArguments> starts;
    std::array<const void*, kMaxArguments> values;
    size_t count = 0;
    for (const proto::View& view : views_) {
      starts[count] = arguments.Start(view);
      values[count] = &starts[count];
      ++count;
    }
    values[count++] = &arguments.first_row;
    for (const uint64_t& number : numbers_) values[count++] = &number;
    CUDA_TRY(cudaLaunchKernel, kernel_, dim3(blocks_), dim3(kProgramBlockThreads),
             const_cast<void**>(values.data()), /*sharedMem=*/0, arguments.stream);
    return absl::OkStatus();
  }

 private:
  cudaKernel_t kernel_ = nullptr;
  std::vector<proto::View> views_;
  std::vector<uint64_t> numbers_;
  unsigned blocks_ = 0;
};

}  // namespace

Prepared PrepareProgram(const proto::Kernel& elementwise, ProgramSource source,
                        const KernelContext& context) {
  const size_t arguments =
      elementwise.inputs_size() + elementwise.outputs_size() + 1 + source.numbers.size();
  if (arguments > kMaxArguments) {
    return InvalidArgument("it needs ", arguments, " arguments, and a GPU takes ", kMaxArguments);
  }
  ASSIGN_OR_RETURN(cudaKernel_t kernel, LoadKernel(kProgramPrelude + source.Definition(kName),
                                                   kName, context.architecture()));
  const int64_t blocks = std::min(CeilDiv(source.items, kProgramBlockThreads),
                                  context.multiprocessors() * kBlocksPerMultiprocessor);
  return std::make_unique<Program>(elementwise, kernel, std::move(source.numbers), blocks);
}

Prepared PrepareElementwise(const proto::Kernel& kernel, const MeshPlace& /*place*/,
                            KernelContext& context) {
  if (NumElements(kernel.outputs(0).shape()) == 0) return std::make_unique<Program>();
  return PrepareProgram(kernel, WriteProgram(kernel), context);
}

Prepared PrepareTakeTile(const proto::Kernel& kernel, const MeshPlace& place,
                         KernelContext& context) {
  return PrepareElementwise(CopyOfTile(kernel, place), place, context);
}

}  // namespace pipeshard::cuda
