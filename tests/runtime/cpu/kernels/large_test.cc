// Positions past 2^31, in a buffer of which only a few pages are ever touched.
#include <sys/mman.h>

#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/runtime/cpu/kernels/common/kernel.h"
#include "tests/runtime/cpu/kernels/harness.h"

namespace pipeshard {
namespace {

constexpr int64_t kFar = (int64_t{1} << 31) + 8;
constexpr int64_t kScratchAt = 1024;
constexpr size_t kBytes = (kFar + 1024) * sizeof(float);

Strided FloatsAt(int64_t offset, const Shape& shape, const Shape& strides) {
  return {.offset = offset, .shape = shape, .strides = strides};
}

class LargeBufferTest : public ::testing::Test {
 protected:
  void SetUp() override {
    void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    ASSERT_NE(memory, MAP_FAILED);
    floats_ = static_cast<float*>(memory);
    floats_[0] = 2;
    floats_[kFar] = 3;
    PrepareThreadForKernels();
  }
  void TearDown() override { munmap(floats_, kBytes); }

  absl::Status Run(proto::Kernel kernel, const std::vector<Strided>& inputs,
                   const Strided& output) {
    for (const Strided& input : inputs) Describe(input, *kernel.add_inputs());
    Describe(output, *kernel.add_outputs());
    RETURN_IF_ERROR(CheckKernel(kernel));
    const std::array slots = {reinterpret_cast<std::byte*>(floats_)};
    return PrepareCpuKernel(kernel)->Run(
        {slots, reinterpret_cast<std::byte*>(floats_ + kScratchAt)});
  }

  float* floats_ = nullptr;
};

TEST_F(LargeBufferTest, Copy) {
  proto::Kernel kernel;
  kernel.mutable_elementwise()->add_results(0);
  ASSERT_OK(Run(kernel, {FloatsAt(0, {2}, {kFar})}, FloatsAt(kFar + 1, {2}, {1})));
  EXPECT_EQ(floats_[kFar + 1], 2);
  EXPECT_EQ(floats_[kFar + 2], 3);
}

TEST_F(LargeBufferTest, MatMul) {
  proto::Kernel kernel;
  kernel.mutable_matmul();
  const Strided factors = FloatsAt(0, {2, 1, 1}, {kFar, 1, 1});
  ASSERT_OK(Run(kernel, {factors, factors}, FloatsAt(1, {2, 1, 1}, {1, 1, 1})));
  EXPECT_EQ(floats_[1], 4);
  EXPECT_EQ(floats_[2], 9);
}

TEST_F(LargeBufferTest, Gather) {
  proto::Kernel kernel;
  kernel.mutable_gather();
  Strided indices = Strided::Dense({DType::kInt64, {1, 1}});
  indices.offset = 1;
  reinterpret_cast<int64_t*>(floats_)[indices.offset] = kFar;
  ASSERT_OK(Run(kernel, {Strided::Dense({DType::kFloat32, {1, kFar + 1, 1}}), indices},
                FloatsAt(kFar + 1, {1, 1, 1}, {1, 1, 1})));
  EXPECT_EQ(floats_[kFar + 1], 3);
}

}  // namespace
}  // namespace pipeshard
