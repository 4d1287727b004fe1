#include "pipeshard/compiler/ops/evaluate.h"
#include "pipeshard/plan/backends/cpu_scratch.h"
#include "tests/runtime/cpu/kernels/harness.h"

namespace pipeshard {
namespace {

PIPESHARD_KERNEL_SUITE(MatMulTest);

TEST_P(MatMulTest, MatchesTheReferenceForEachOrderOfOperands) {
  const std::vector<Shape> sizes = {{1, 1, 1},    {1, 37, 5},  {37, 1, 5},
                                    {9, 7, 1},    {8, 32, 16}, {15, 70, 33},
                                    {67, 35, 40}, {130, 3, 5}, {3, 130, 1}};
  for (const Shape& size : sizes) {
    const auto [m, n, k] = std::tuple(size[0], size[1], size[2]);
    for (const Value a : {Normal({m, k}), SwapAxes(Normal({k, m}), 0, 1)}) {
      for (const Value b : {Normal({k, n}), SwapAxes(Normal({n, k}), 0, 1)}) {
        ExpectMatches(MatMul(a, b));
        ExpectMatches(MatMul(a, b), Arrangement::kGaps);
      }
    }
  }
}

TEST_P(MatMulTest, BroadcastsBatches) {
  for (const Arrangement arrangement : kArrangements) {
    ExpectMatches(MatMul(Normal({2, 1, 5, 7}), Normal({1, 3, 7, 4})), arrangement);
    ExpectMatches(MatMul(Normal({3, 5, 7}), Normal({3, 7, 4})), arrangement);
  }
}

TEST_P(MatMulTest, TakesEmptyOperands) {
  ExpectMatches(MatMul(Normal({3, 0}), Normal({0, 4})));
  ExpectMatches(MatMul(Normal({0, 3}), Normal({3, 4})));
  ExpectMatches(MatMul(Normal({0, 2, 3}), Normal({0, 3, 4})));
}

enum class Addend { kNone, kResult, kBias, kMatrix, kBiasAndMatrix };

struct ProductCase {
  Shape batches;
  Shape size;                  // m, n and k.
  std::array<DType, 3> types;  // Of a, b and the result.
  bool has_factor;
  Addend addend;
  proto::MatMul::Skipping skips;
};

// With small whole numbers, which every type holds, and whose sums are exact on any hardware.
class ExactProductTest : public KernelTest {
 protected:
  void ExpectEachFormExact(const Shape& batches, const Shape& size,
                           const std::array<DType, 3>& types,
                           proto::MatMul::Skipping skips = proto::MatMul::NOTHING) {
    for (const bool has_factor : {false, true}) {
      for (const Addend addend : {Addend::kNone, Addend::kResult, Addend::kBias, Addend::kMatrix,
                                  Addend::kBiasAndMatrix}) {
        if (addend == Addend::kResult && types[2] != DType::kFloat32) continue;
        ExpectExact({batches, size, types, has_factor, addend, skips});
      }
    }
  }

  void ExpectExact(const ProductCase& test) {
    const auto [m, n, k] = std::tuple(test.size[0], test.size[1], test.size[2]);
    Memory memory;
    std::vector<Strided> inputs = {Operand(memory, test.types[0], test.batches, {m, k}),
                                   Operand(memory, test.types[1], test.batches, {k, n})};
    const TensorType type = {test.types[2], Joined(test.batches, {m, n})};
    const int64_t gap = k == 0 ? 0 : std::array{0, 0, 3, 8}[random_() % 4];
    const auto rows = [&] {
      return gap == 0 ? Numbers(memory, type) : memory.PlaceRows(Draw(type), gap);
    };
    const Strided result = rows();
    if (test.skips != proto::MatMul::NOTHING)
      inputs.push_back(memory.Place(DrawLive(test.skips == proto::MatMul::ROWS ? m : k)));
    const Strided factor = Numbers(memory, {DType::kFloat32, {}});
    if (test.has_factor) inputs.push_back(factor);

    Array expected = test.addend == Addend::kResult ? memory.Read(result) : Array(type);
    const auto add = [&](const Strided& term) {
      inputs.push_back(term);
      const Array terms = memory.Read(term.BroadcastTo(type.shape));
      for (int64_t i = 0; i < terms.size(); ++i) expected[i] += terms[i];
    };
    const bool adds_both = test.addend == Addend::kBiasAndMatrix;
    if (adds_both || test.addend == Addend::kBias) add(Numbers(memory, {type.dtype, {n}}));
    if (adds_both || test.addend == Addend::kMatrix) add(rows());
    if (test.skips != proto::MatMul::NOTHING) FillDead(test, inputs, 0, memory);
    AddProduct(memory.Read(inputs[0]), memory.Read(inputs[1]),
               test.has_factor ? memory.Read(factor)[0] : 1, expected);
    // A CPU never reads the dead parts of a large product in float32.
    if (test.skips != proto::MatMul::NOTHING && !IsOnGpu() && std::min(m, n) > 128 &&
        test.types[0] == DType::kFloat32) {
      FillDead(test, inputs, NAN, memory);
    }
    expected.type.dtype = result.dtype;
    RoundToType(expected);
    proto::Kernel kernel;
    kernel.mutable_matmul()->set_skips(test.skips);
    kernel.set_accumulate(test.addend == Addend::kResult);
    ASSERT_OK(memory.Run(kernel, inputs, {result}));
    EXPECT_TRUE(IsClose(memory.Read(result), expected, 0, 0))
        << NameOf(test.types[0]) << " times " << NameOf(test.types[1]) << ", factor "
        << test.has_factor << ", addend " << static_cast<int>(test.addend) << ", gap " << gap;
  }

 private:
  static Shape Joined(Shape batches, const Shape& matrix) {
    batches.insert(batches.end(), matrix.begin(), matrix.end());
    return batches;
  }

  static void AddProduct(const Array& a, const Array& b, double factor, Array& sums) {
    const auto [m, n, k] = std::tuple(a.dim(-2), b.dim(-1), a.dim(-1));
    for (int64_t at = 0; at < sums.size(); ++at) {
      for (int64_t i = 0; i < k; ++i) {
        sums[at] += factor * a[at / n * k + i] * b[(at / n / m * k + i) * n + at % n];
      }
    }
  }

  Array Draw(const TensorType& type) {
    Array array(type);
    for (double& x : array.values) x = std::array{-3, -1, 2, 3}[random_() % 4];
    return array;
  }

  static void FillDead(const ProductCase& test, const std::vector<Strided>& inputs, double number,
                       Memory& memory) {
    Array a = memory.Read(inputs[0]);
    const Array live = memory.Read(inputs[2]);
    for (int64_t i = 0; i < a.size(); ++i) {
      if (live[test.skips == proto::MatMul::ROWS ? i / a.dim(1) : i % a.dim(1)] == 0) a[i] = number;
    }
    a.type.dtype = inputs[0].dtype;
    memory.Write(a, inputs[0]);
  }

  // Runs of any length, so that strips, groups and blocks meet gaps everywhere.
  Array DrawLive(int64_t count) {
    Array live({DType::kBool, {count}});
    const uint64_t mean_run = std::array{2, 9, 70, 1000}[random_() % 4];
    bool is_live = random_() % 2 == 0;
    for (double& x : live.values) x = (is_live ^= random_() % mean_run == 0) ? 1 : 0;
    return live;
  }

  // Most are aligned, as in a plan.
  Strided Numbers(Memory& memory, const TensorType& type, bool is_dense = true) {
    const Array array = Draw(type);
    if (random_() % 4 == 0) {
      return memory.Place(array, is_dense ? Arrangement::kShifted : Arrangement::kGaps);
    }
    return memory.Place(array);
  }

  // In either order, and repeated along some of the batches.
  Strided Operand(Memory& memory, DType type, const Shape& batches, const Shape& matrix) {
    Shape stored = Joined(batches, matrix);
    const size_t last = stored.size() - 1;
    for (size_t dim = 0; dim < batches.size(); ++dim) {
      if (random_() % 4 == 0) stored[dim] = 1;
    }
    std::vector<int> order = Axes(static_cast<int>(stored.size()));
    if (random_() % 2 == 0) {
      std::swap(stored[last - 1], stored[last]);
      std::swap(order[last - 1], order[last]);
    }
    return Numbers(memory, {type, stored}, /*is_dense=*/false)
        .Transposed(order)
        .BroadcastTo(Joined(batches, matrix));
  }
};

PIPESHARD_ON_EACH_TARGET(ExactProductTest);

constexpr DType kResultTypes[] = {DType::kFloat32, DType::kBFloat16};
constexpr DType kOperandTypes[] = {DType::kFloat32, DType::kBFloat16, DType::kFloat8E4M3,
                                   DType::kFloat8E5M2};

TEST_P(ExactProductTest, TakesEveryMixOfTypesWithAFactorAndABias) {
  for (const DType a : kOperandTypes) {
    for (const DType b : kOperandTypes) {
      for (const DType result : kResultTypes) {
        ExpectEachFormExact({2, 3}, {3, 5, 7}, {a, b, result});
        ExpectEachFormExact({}, {8, 16, 16}, {a, b, result});
      }
    }
  }
}

// A GPU multiplies these without widening them.
TEST_P(ExactProductTest, TakesBytesInMultiplesOf16) {
  for (const Shape& size : std::vector<Shape>{{1, 8, 16}, {5, 64, 16}, {16, 24, 32}}) {
    for (const DType result : kResultTypes) {
      ExpectEachFormExact({}, size, {DType::kFloat8E5M2, DType::kFloat8E4M3, result});
      ExpectEachFormExact({2, 2}, size, {DType::kFloat8E4M3, DType::kFloat8E4M3, result});
    }
  }
}

TEST_P(ExactProductTest, CutsEachDimensionIntoBlocks) {
  for (const Shape& size :
       std::vector<Shape>{{53, kMatMulPanelColumns + 17, 5},
                          {50, 24, 130},
                          {50, 48, 130},
                          {59, 19, kMatMulPanelRows + 1},
                          {kMatMulBlockRows + 7, 33, 3},
                          {49, kMatMulPanelColumns + 1, kMatMulPanelRows + 3}}) {
    ExpectEachFormExact({}, size, {DType::kFloat32, DType::kFloat32, DType::kFloat32});
  }
}

TEST_P(ExactProductTest, LeavesOutDeadRowsAndTerms) {
  for (const DType type : kResultTypes) {
    const std::array types = {type, type, type};
    for (const proto::MatMul::Skipping skips : {proto::MatMul::ROWS, proto::MatMul::TERMS}) {
      for (const Shape& size :
           std::vector<Shape>{{0, 3, 2}, {2, 3, 0}, {9, 5, 7}, {200, 3, 90}, {5, 20, 300}})
        ExpectEachFormExact({}, size, types, skips);
    }
    ExpectEachFormExact({}, {150, kMatMulPanelColumns + 17, 5}, types, proto::MatMul::ROWS);
    ExpectEachFormExact({}, {3 * kMatMulBlockRows, 17, 2}, types, proto::MatMul::ROWS);
    ExpectEachFormExact({}, {60, 16, kMatMulPanelRows + 1}, types, proto::MatMul::ROWS);
    ExpectEachFormExact({}, {130, 130, 20}, types, proto::MatMul::TERMS);
    ExpectEachFormExact({}, {48, 16, 3 * kMatMulPanelRows}, types, proto::MatMul::TERMS);
  }
}

TEST_P(ExactProductTest, AddsTheBiasOnceToSumsOfSeveralBlocksOrNone) {
  for (const Shape& size : std::vector<Shape>{{1, 1, 1},
                                              {3, 4, 0},
                                              {0, 4, 3},
                                              {3, 2, kMatMulPanelRows + 1},
                                              {kMatMulBlockRows + 1, 2, 2},
                                              {2, kMatMulBlockColumns + 1, 2}}) {
    for (const DType type : kResultTypes) ExpectEachFormExact({2}, size, {type, type, type});
  }
}

}  // namespace
}  // namespace pipeshard
