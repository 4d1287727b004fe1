// Runs kernels in guarded memory, and compares them with the compiler's reference evaluation.
#pragma once

#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "pipeshard/compiler/ir/strided.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/query/mesh_place.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {

// How a test lays out an operand. The last is dense, but aligned only to its element.
enum class Arrangement { kDense, kGaps, kTransposed, kReversed, kShifted };
inline constexpr Arrangement kArrangements[] = {Arrangement::kDense, Arrangement::kGaps,
                                                Arrangement::kTransposed, Arrangement::kReversed};

// The view's slot is the number of the storage.
void Describe(const Strided& strided, proto::View& view);

// Buffers that start full of NaN, so that a kernel that reads a gap, or skips a write, shows it.
class Memory {
 public:
  Strided Allocate(const TensorType& type, Arrangement arrangement = Arrangement::kDense);
  Strided Place(const Array& array, Arrangement arrangement = Arrangement::kDense);
  // Dense, but for `gap` elements after each row.
  Strided PlaceRows(const Array& array, int64_t gap);
  void Write(const Array& array, const Strided& view);
  Array Read(const Strided& view) const;
  std::byte* data(const Strided& view) { return buffers_[view.storage].data(); }

  // Runs it on the test's device. Fails the test if the kernel writes past its scratch or outside
  // its outputs, gives other bits the second time, or allocates on the CPU.
  absl::Status Run(proto::Kernel kernel, const std::vector<Strided>& inputs,
                   const std::vector<Strided>& outputs, int64_t first_row = 0,
                   const MeshPlace& place = {});

 private:
  std::vector<std::vector<std::byte>> buffers_;
};

struct RunOptions {
  Arrangement arrangement = Arrangement::kDense;
  bool accumulate = false;  // By a second run, which doubles the result.
  // What the op is told when it asks how a dimension is split, and around which factor.
  std::optional<proto::Tiles> tiles = {};
  MeshPlace place = {};
  int shifted = -1;  // Which of the dense operands and results that the op asks for is kShifted.
};

// Lowers an op for the operands' own types, and runs its kernels.
absl::StatusOr<std::vector<Array>> LowerAndRun(const Op& op, const std::vector<Array>& operands,
                                               const std::vector<TensorType>& results,
                                               const RunOptions& options);

// The node that made `value`, or the value that it is a view of.
const Node& KernelNodeOf(Value value);

double LargestFinite(const Array& array);  // In size.
// The error that float32 arithmetic may leave in a result: a share of its largest finite element.
double Float32Error(const Array& expected);

// Each element may differ by `tolerance` times its size plus `floor`. NaN and infinity must match.
::testing::AssertionResult IsClose(const Array& actual, const Array& expected, double tolerance,
                                   double floor);

// A suite's tests run once for each instruction set that both the build and this CPU have, and
// once as `Cuda` on a GPU. That run is skipped if there is none, unless $PIPESHARD_CUDA_MODULE is
// set.
class KernelTest : public ::testing::TestWithParam<int64_t> {
 public:
  static constexpr int64_t kCudaTarget = 0;  // No instruction set has this number.

  static std::vector<int64_t> Targets();
  static std::string TargetName(const ::testing::TestParamInfo<int64_t>& target);

 protected:
  static bool IsOnGpu();

  void SetUp() override;
  void TearDown() override;

  // Inputs of the test's graph.
  Value Given(const TensorType& type, std::vector<double> values);
  Value Normal(const Shape& shape, double mean = 0, double deviation = 1);
  Value Integers(const Shape& shape, int64_t lowest, int64_t highest);

  // The slow evaluation: each op in double precision, with its result rounded.
  Array Reference(Value value);

  std::vector<Array> ReferenceOperands(const Node& node);
  std::vector<Array> ReferenceResults(const Node& node);

  // Lowers the op that made `value`, and runs it on the reference's operands.
  absl::StatusOr<std::vector<Array>> RunOp(Value value,
                                           Arrangement arrangement = Arrangement::kDense,
                                           bool accumulate = false);
  // Compares all of that op's results, with and without accumulation. Errors count against the
  // largest finite element of each.
  void ExpectMatches(Value value, Arrangement arrangement = Arrangement::kDense);
  // The gradient of one operand of that op, for a random gradient of `value`. The op is told that
  // those of its first operands are wanted.
  Value GradientOf(Value value, int operand, size_t wanted_operands = SIZE_MAX);

  std::mt19937_64 random_{7};

 private:
  Graph graph_;
  std::vector<Array> inputs_;
};

}  // namespace pipeshard

#define PIPESHARD_ON_EACH_TARGET(name)                                           \
  INSTANTIATE_TEST_SUITE_P(On, name, ::testing::ValuesIn(KernelTest::Targets()), \
                           KernelTest::TargetName)

// NOLINTBEGIN(bugprone-macro-parentheses): `name` is declared.
#define PIPESHARD_KERNEL_SUITE(name) \
  class name : public KernelTest {}; \
  PIPESHARD_ON_EACH_TARGET(name)
// NOLINTEND(bugprone-macro-parentheses)
