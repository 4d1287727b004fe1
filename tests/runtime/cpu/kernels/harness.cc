#include "tests/runtime/cpu/kernels/harness.h"

#include <cmath>
#include <cstdlib>
#include <cstring>

#include "pipeshard/base/check.h"
#include "pipeshard/compiler/ops/evaluate.h"
#include "pipeshard/plan/backends/cpu_scratch.h"
#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/cpu/kernels/common/kernel.h"
#include "pipeshard/runtime/cpu/kernels/common/targets.h"
#include "tests/runtime/cpu/kernels/gpu_runner.h"

namespace {
thread_local int64_t allocations = 0;
}  // namespace

void* operator new(size_t bytes) {
  ++allocations;
  void* memory = std::malloc(std::max<size_t>(bytes, 1));
  PIPESHARD_CHECK(memory != nullptr);
  return memory;
}
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return operator new(bytes);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

namespace pipeshard {
namespace {

constexpr auto kUnwritten = std::byte{0xff};
constexpr int64_t kGuardBytes = 256;
constexpr double kTolerance = 2e-6;

// Set while a test runs on a GPU.
std::unique_ptr<GpuRunner> gpu;

// Calls `visit(offset in a dense tensor, offset in the view's buffer, bytes)` for each element.
template <typename Visit>
void ForEachElement(const Strided& view, const Visit& visit) {
  const int64_t bytes = SizeOf(view.dtype);
  int64_t index = 0;
  for (const int64_t position : view.Positions()) visit(index++ * bytes, position * bytes, bytes);
}

class TestEmitter : public Emitter {
 public:
  TestEmitter(const std::vector<Array>& operands, const std::vector<TensorType>& results,
              const RunOptions& options)
      : types_{.results = results}, options_(options), results_(results.size()) {
    for (const Array& operand : operands) {
      types_.operands.push_back(operand.type);
      operands_.push_back(memory_.Place(operand, options.arrangement));
    }
  }

  const OpTypes& types() const override { return types_; }
  Strided Operand(int index) override { return operands_[index]; }
  std::optional<proto::Tiles> OperandTiles(int /*index*/, int /*dim*/) const override {
    return options_.tiles;
  }
  std::optional<proto::Tiles> ResultTiles(int /*index*/, int /*dim*/) const override {
    return options_.tiles;
  }
  Shape OperandAround(int index, const DimFactor& factor) const override {
    return Around(operand_shape(index), factor.dim);
  }
  Shape ResultAround(int index, const DimFactor& factor) const override {
    return Around(result_shape(index), factor.dim);
  }
  Strided Dense(const Strided& source, const Shape& shape) override {
    Array array = memory_.Read(source);
    array.type = {source.dtype, shape};
    return memory_.Place(array, NextDense());
  }
  Strided Result(int index, const Shape& shape) override {
    return results_[index] = memory_.Allocate({types_.results[index].dtype, shape}, NextDense());
  }
  Strided Allocate(const TensorType& type) override {
    return memory_.Allocate(type, options_.arrangement);
  }
  void SetResult(int index, const Strided& view) override { results_[index] = view; }
  void Copy(const Strided& source, const Strided& target) override {
    proto::Kernel copy;
    copy.mutable_elementwise()->add_results(0);
    status_.Update(memory_.Run(copy, {source}, {target}));
  }

  void Emit(proto::Kernel kernel, const std::vector<Strided>& inputs,
            const std::vector<Strided>& outputs) override {
    kernel.set_name("tested");
    status_.Update(memory_.Run(kernel, inputs, outputs, 0, options_.place));
    kernel.set_accumulate(true);
    if (options_.accumulate)
      status_.Update(memory_.Run(kernel, inputs, outputs, 0, options_.place));
  }

  absl::StatusOr<std::vector<Array>> Results() const {
    RETURN_IF_ERROR(status_);
    std::vector<Array> arrays;
    arrays.reserve(results_.size());
    for (const Strided& result : results_) arrays.push_back(memory_.Read(result));
    return arrays;
  }

 private:
  // The tests' factors are whole dimensions.
  static Shape Around(absl::Span<const int64_t> shape, int dim) {
    return {NumElements(shape.first(dim)), shape[dim], NumElements(shape.subspan(dim + 1))};
  }

  Arrangement NextDense() {
    return dense_tensors_++ == options_.shifted ? Arrangement::kShifted : Arrangement::kDense;
  }

  OpTypes types_;
  RunOptions options_;
  Memory memory_;
  std::vector<Strided> operands_;
  std::vector<Strided> results_;
  int dense_tensors_ = 0;
  absl::Status status_;
};

absl::Status RunOnCpu(proto::Kernel kernel, Buffers& buffers, int64_t first_row,
                      const MeshPlace& place) {
  const int64_t scratch_bytes = CpuScratchBytes(kernel);
  std::vector<std::byte> scratch(kBufferAlignment + scratch_bytes + kGuardBytes, kUnwritten);
  std::byte* aligned = &scratch[-reinterpret_cast<uintptr_t>(scratch.data()) % kBufferAlignment];
  std::vector<std::byte*> slots;
  slots.reserve(buffers.size());
  for (std::vector<std::byte>& buffer : buffers) slots.push_back(buffer.data());
  const std::unique_ptr<CpuKernel> prepared = PrepareCpuKernel(kernel, place);
  kernel.Clear();

  // The first run lets oneDNN generate its code, and shows whether the second gives the same bits.
  const Buffers before = buffers;
  RETURN_IF_ERROR(prepared->Run({slots, aligned, first_row}));
  const Buffers first_run = buffers;
  for (size_t i = 0; i < slots.size(); ++i) std::ranges::copy(before[i], slots[i]);
  const int64_t allocations_before = allocations;
  RETURN_IF_ERROR(prepared->Run({slots, aligned, first_row}));
  EXPECT_EQ(allocations, allocations_before);
  EXPECT_TRUE(buffers == first_run);
  EXPECT_EQ(std::count(aligned + scratch_bytes, aligned + scratch_bytes + kGuardBytes, kUnwritten),
            kGuardBytes);
  return absl::OkStatus();
}

const Node& ProducerOf(Value value) { return Module::Of(value).producer(Module::IdOf(value)); }

}  // namespace

absl::StatusOr<std::vector<Array>> LowerAndRun(const Op& op, const std::vector<Array>& operands,
                                               const std::vector<TensorType>& results,
                                               const RunOptions& options) {
  TestEmitter emitter(operands, results, options);
  op.Lower(emitter);
  return emitter.Results();
}

const Node& KernelNodeOf(Value value) {
  while (ProducerOf(value).op->IsView()) value = OperandOf(value);
  return ProducerOf(value);
}

double LargestFinite(const Array& array) {
  double largest = 0;
  for (const double x : array.values) {
    largest = std::max(largest, std::isfinite(x) ? std::abs(x) : 0);
  }
  return largest;
}

double Float32Error(const Array& expected) { return kTolerance * LargestFinite(expected); }

void Describe(const Strided& strided, proto::View& view) {
  view.set_slot(strided.storage);
  view.set_offset(strided.offset * SizeOf(strided.dtype));
  view.set_type(ToProto(strided.dtype));
  view.mutable_shape()->Assign(strided.shape.begin(), strided.shape.end());
  view.mutable_strides()->Assign(strided.strides.begin(), strided.strides.end());
}

Strided Memory::Allocate(const TensorType& type, Arrangement arrangement) {
  const int rank = static_cast<int>(type.shape.size());
  std::vector<int> order = Axes(rank);
  if (arrangement == Arrangement::kReversed) std::ranges::reverse(order);
  if (arrangement == Arrangement::kTransposed && rank > 1)
    std::swap(order[rank - 1], order[rank - 2]);
  Strided view = Strided::Dense(type, static_cast<int>(buffers_.size()));
  int64_t size = 1;
  for (int i = rank - 1; i >= 0; --i) {
    view.strides[order[i]] = size;
    size *= type.shape[order[i]] + (arrangement == Arrangement::kGaps ? 3 : 0);
  }
  view.offset = arrangement == Arrangement::kGaps || arrangement == Arrangement::kShifted ? 1 : 0;
  buffers_.emplace_back((view.offset + size) * SizeOf(type.dtype) + kGuardBytes, kUnwritten);
  return view;
}

Strided Memory::Place(const Array& array, Arrangement arrangement) {
  Strided view = Allocate(array.type, arrangement);
  Write(array, view);
  return view;
}

Strided Memory::PlaceRows(const Array& array, int64_t gap) {
  TensorType filled = array.type;
  filled.shape.back() += gap;
  Strided view =
      Allocate(filled).Sliced(static_cast<int>(filled.shape.size()) - 1, 0, array.dim(-1));
  Write(array, view);
  return view;
}

void Memory::Write(const Array& array, const Strided& view) {
  const Tensor tensor = array.ToTensor();
  ForEachElement(view, [&](int64_t dense, int64_t strided, int64_t bytes) {
    std::memcpy(data(view) + strided, &tensor.bytes()[dense], bytes);
  });
}

Array Memory::Read(const Strided& view) const {
  Tensor tensor({view.dtype, view.shape});
  ForEachElement(view, [&](int64_t dense, int64_t strided, int64_t bytes) {
    std::memcpy(&tensor.bytes()[dense], &buffers_[view.storage][strided], bytes);
  });
  return Array(tensor);
}

absl::Status Memory::Run(proto::Kernel kernel, const std::vector<Strided>& inputs,
                         const std::vector<Strided>& outputs, int64_t first_row,
                         const MeshPlace& place) {
  for (const Strided& input : inputs) Describe(input, *kernel.add_inputs());
  for (const Strided& output : outputs) Describe(output, *kernel.add_outputs());
  RETURN_IF_ERROR(CheckKernel(kernel));
  Buffers expected = buffers_;
  RETURN_IF_ERROR(gpu != nullptr ? gpu->Run(kernel, buffers_, first_row, place)
                                 : RunOnCpu(kernel, buffers_, first_row, place));
  for (const Strided& output : outputs) {
    ForEachElement(output, [&](int64_t /*dense*/, int64_t strided, int64_t bytes) {
      std::memcpy(&expected[output.storage][strided], data(output) + strided, bytes);
    });
  }
  EXPECT_TRUE(buffers_ == expected) << "the kernel wrote outside its outputs";
  return absl::OkStatus();
}

::testing::AssertionResult IsClose(const Array& actual, const Array& expected, double tolerance,
                                   double floor) {
  if (actual.size() != expected.size()) return ::testing::AssertionFailure() << "sizes differ";
  for (int64_t i = 0; i < actual.size(); ++i) {
    const double right = expected[i];
    const bool is_close = std::isfinite(right)
                              ? std::abs(actual[i] - right) <= tolerance * std::abs(right) + floor
                              : actual[i] == right || (std::isnan(right) && std::isnan(actual[i]));
    if (!is_close) {
      return ::testing::AssertionFailure() << "element " << i << " of " << expected.type.ToString()
                                           << " is " << actual[i] << ", not " << right;
    }
  }
  return ::testing::AssertionSuccess();
}

std::vector<int64_t> KernelTest::Targets() {
  std::vector<int64_t> targets = hwy::SupportedAndGeneratedTargets();
  targets.push_back(kCudaTarget);
  return targets;
}

std::string KernelTest::TargetName(const ::testing::TestParamInfo<int64_t>& target) {
  return target.param == kCudaTarget ? "Cuda" : hwy::TargetName(target.param);
}

bool KernelTest::IsOnGpu() { return GetParam() == kCudaTarget; }

void KernelTest::SetUp() {
  if (!IsOnGpu()) {
    hwy::SetSupportedTargetsForTest(GetParam());
    PrepareThreadForKernels();
    return;
  }
  absl::StatusOr<std::unique_ptr<GpuRunner>> runner = GpuRunner::Create();
  if (!runner.ok() && std::getenv("PIPESHARD_CUDA_MODULE") == nullptr) {
    GTEST_SKIP() << runner.status().message();
  }
  ASSERT_OK_AND_ASSIGN(gpu, std::move(runner));
}

void KernelTest::TearDown() {
  gpu.reset();
  hwy::SetSupportedTargetsForTest(0);
}

Value KernelTest::Given(const TensorType& type, std::vector<double> values) {
  Array& array = inputs_.emplace_back(type);
  PIPESHARD_CHECK(values.size() == array.values.size());
  array.values = std::move(values);
  RoundToType(array);
  return AddInput(ModuleOf(graph_), absl::StrCat("x", inputs_.size()), type);
}

Value KernelTest::Normal(const Shape& shape, double mean, double deviation) {
  std::normal_distribution<double> draw(mean, deviation);
  std::vector<double> values(NumElements(shape));
  for (double& value : values) value = draw(random_);
  return Given({DType::kFloat32, shape}, std::move(values));
}

Value KernelTest::Integers(const Shape& shape, int64_t lowest, int64_t highest) {
  std::uniform_int_distribution<int64_t> draw(lowest, highest);
  std::vector<double> values(NumElements(shape));
  for (double& value : values) value = static_cast<double>(draw(random_));
  return Given({DType::kInt64, shape}, std::move(values));
}

Array KernelTest::Reference(Value value) {
  EXPECT_OK(graph_.status());
  const auto input = [&](const Node& node) { return inputs_[node.As<InputSource>()->index]; };
  return Evaluator(ModuleOf(graph_), input, Evaluator::Precision::kDevice)
      .Evaluate(Module::IdOf(value))
      .value();
}

std::vector<Array> KernelTest::ReferenceOperands(const Node& node) {
  std::vector<Array> operands;
  for (const Value x : ModuleOf(graph_).Handles(node.operands)) operands.push_back(Reference(x));
  return operands;
}

std::vector<Array> KernelTest::ReferenceResults(const Node& node) {
  std::vector<Array> results;
  for (const Value x : ModuleOf(graph_).Handles(node.results)) results.push_back(Reference(x));
  return results;
}

absl::StatusOr<std::vector<Array>> KernelTest::RunOp(Value value, Arrangement arrangement,
                                                     bool accumulate) {
  RETURN_IF_ERROR(graph_.status());
  const Node& node = KernelNodeOf(value);
  return LowerAndRun(*node.op, ReferenceOperands(node), ModuleOf(graph_).TypesOf(node).results,
                     {arrangement, accumulate});
}

void KernelTest::ExpectMatches(Value value, Arrangement arrangement) {
  ASSERT_OK(graph_.status());
  const Node& node = KernelNodeOf(value);
  SCOPED_TRACE(
      absl::StrCat(node.op->ToString(), " in arrangement ", static_cast<int>(arrangement)));
  for (int runs = 1; runs <= (node.op->CanAccumulate() ? 2 : 1); ++runs) {
    ASSERT_OK_AND_ASSIGN(const std::vector<Array> results, RunOp(value, arrangement, runs > 1));
    for (size_t i = 0; i < results.size(); ++i) {
      Array expected = Reference(ModuleOf(graph_).Handle(node.results[i]));
      for (double& element : expected.values) element *= runs;
      EXPECT_TRUE(IsClose(results[i], expected, 0, Float32Error(expected)))
          << "result " << i << " after " << runs << " runs";
    }
  }
}

Value KernelTest::GradientOf(Value value, int operand, size_t wanted_operands) {
  Module& module = ModuleOf(graph_);
  const Node& node = ProducerOf(value);
  std::vector<bool> wanted(std::min(wanted_operands, node.operands.size()), true);
  wanted.resize(node.operands.size());
  return node.op->Gradient(
      {module.Handles(node.operands), module.Handles(node.results), Normal(value.shape()), wanted},
      operand);
}

}  // namespace pipeshard
