// Kernels on every device of a mesh, against the reference of the whole op. Tiles are unequal, and
// some are empty.
#include <cmath>

#include "pipeshard/plan/query/queries.h"
#include "tests/runtime/cpu/kernels/harness.h"
#include "tests/support/two_axes.h"

namespace pipeshard {
namespace {

const AxisSizes kShape = {2, 3};
constexpr MeshAxes kAxes[] = {kRowAxis, kColumnAxis, kBothAxes};

proto::Tiles MakeTiles(MeshAxes axes, int64_t size) {
  proto::Tiles tiles;
  tiles.set_axes(axes);
  tiles.set_size(size);
  return tiles;
}

// The group of the mesh's last device.
std::vector<MeshPlace> Group(MeshAxes axes) {
  std::vector<MeshPlace> group;
  for (const int position : MeshPlace{kShape, GroupSize(kShape) - 1}.GroupPositions(axes)) {
    group.push_back({kShape, position});
  }
  return group;
}

Array Cut(const Array& whole, int dim, Interval tile) {
  const Strided view = Strided::Dense(whole.type).Sliced(dim, tile.begin, tile.end);
  Array part(TensorType{whole.type.dtype, view.shape});
  std::ranges::transform(view.Positions(), part.values.begin(),
                         [&](int64_t i) { return whole[i]; });
  return part;
}

// The dimension that is the factor, or -1.
int DimOf(const FactorRule::Dims& dims, int factor) {
  const auto dim = std::ranges::find(dims, std::vector{factor});
  return dim == dims.end() ? -1 : static_cast<int>(dim - dims.begin());
}

class TilesTest : public KernelTest {
 protected:
  // Runs the op that made `value` with its factor of `size` split. Each device must give its tile
  // of the result or, if the result lacks the factor, its share.
  void ExpectTilesMatch(Value value, int64_t size) {
    const Node& node = KernelNodeOf(value);
    const FactorRule rule = node.op->Factors(Module::Of(value).TypesOf(node));
    const auto factor = std::ranges::find(rule.factors, size, &FactorRule::Factor::size);
    ASSERT_NE(factor, rule.factors.end());
    const bool is_logarithm = factor->reduction == Partial::Kind::kLogSumExp;
    const int index = static_cast<int>(factor - rule.factors.begin());
    const int result_dim = DimOf(rule.results[0], index);
    const Array expected = Reference(Module::Of(value).Handle(node.results[0]));
    for (const MeshAxes axes : kAxes) {
      SCOPED_TRACE(absl::StrCat(node.op->ToString(), " along ", axes));
      Array total(expected.type);
      for (const MeshPlace& place : Group(axes)) {
        const Interval tile = place.Tile(MakeTiles(axes, size));
        std::vector<Array> operands = ReferenceOperands(node);
        for (size_t i = 0; i < operands.size(); ++i) {
          const int dim = DimOf(rule.operands[i], index);
          if (dim >= 0) operands[i] = Cut(operands[i], dim, tile);
        }
        const Array own = result_dim < 0 ? expected : Cut(expected, result_dim, tile);
        const RunOptions options = {.tiles = MakeTiles(axes, size), .place = place};
        ASSERT_OK_AND_ASSIGN(const auto results,
                             LowerAndRun(*node.op, operands, {own.type}, options));
        if (result_dim >= 0) {
          EXPECT_TRUE(IsClose(results[0], own, 0, Float32Error(expected)));
          continue;
        }
        for (int64_t i = 0; i < total.size(); ++i) {
          total[i] += is_logarithm ? std::exp(results[0][i]) : results[0][i];
        }
      }
      if (result_dim >= 0) continue;
      for (double& sum : total.values) sum = is_logarithm ? std::log(sum) : sum;
      EXPECT_TRUE(IsClose(total, expected, 0, Float32Error(expected)));
    }
  }
};

PIPESHARD_ON_EACH_TARGET(TilesTest);

TEST_P(TilesTest, CrossEntropyOverTilesOfTheClasses) {
  for (const int64_t classes : {2, 5, 107}) {
    std::vector<double> labels = {kIgnoredLabel};
    for (int64_t label = 0; label < classes; ++label) labels.push_back(static_cast<double>(label));
    const Value losses = CrossEntropyLosses(Normal({classes + 1, classes}, 0, 3),
                                            Given({DType::kInt64, {classes + 1}}, labels));
    ExpectTilesMatch(OperandOf(losses, 2), classes);
    ExpectTilesMatch(losses, classes);
    ExpectTilesMatch(GradientOf(losses, 0), classes);
  }
}

TEST_P(TilesTest, LookupsInTilesOfATable) {
  for (const int64_t length : {2, 5, 13}) {
    for (const auto& [tables, lists] : {std::pair(1, 1), {1, 3}, {3, 1}, {3, 3}}) {
      const Value indices = Integers({lists, 40}, -length, length - 1);
      const Value rows = GatherRows(Normal({tables, length, 19}), indices, /*wrap_negative=*/true);
      ExpectTilesMatch(rows, length);
      ExpectTilesMatch(GradientOf(rows, 0), length);
    }
  }
}

TEST_P(TilesTest, ScatterAddOfManyRowsForOtherTiles) {
  const Value rows = GatherRows(Normal({1, 5, 8}), Integers({1, 700}, 0, 4), false);
  ExpectTilesMatch(GradientOf(rows, 0), 5);
}

TEST_P(TilesTest, RoutedProductsOverTilesOfTheExperts) {
  for (const int64_t experts : {2, 7}) {
    for (const bool sums : {false, true}) {
      const Value y = RoutedProduct(Normal({9, 3, 5}), Normal({experts, 5, 4}),
                                    Integers({9, 3}, 0, experts - 1), sums);
      ExpectTilesMatch(y, experts);
      ExpectTilesMatch(GradientOf(y, 1), experts);
    }
  }
}

TEST_P(TilesTest, SumsOverEmptyTiles) {
  ExpectTilesMatch(MatMul(Normal({3, 2}), Normal({2, 4})), 2);
  ExpectTilesMatch(Sum(Normal({3, 2, 4}), {1}), 2);
  ExpectTilesMatch(GradientOf(LayerNorm(Normal({2, 7}), Normal({7})), 1), 2);
}

TEST_P(TilesTest, AProductOfNoDepthLeavesAnAccumulatorAlone) {
  Memory memory;
  const Array before = Reference(Normal({3, 4}));
  const Strided sum = memory.Place(before);
  proto::Kernel kernel;
  kernel.mutable_matmul();
  kernel.set_accumulate(true);
  const Strided a = memory.Allocate({DType::kBFloat16, {3, 0}});
  ASSERT_OK(memory.Run(kernel, {a, memory.Allocate({DType::kFloat32, {0, 4}})}, {sum}));
  EXPECT_EQ(memory.Read(sum).values, before.values);
}

TEST_P(TilesTest, RefusesWhatIsOutsideEveryTile) {
  const RunOptions options = {.tiles = MakeTiles(kColumnAxis, 5), .place = {{1, 3}, 1}};
  const Array five = Reference(Given({DType::kInt64, {1, 1}}, {5}));
  const Array tile = Reference(Normal({1, 2, 1}));
  const Value rows = GatherRows(Normal({1, 5, 1}), Integers({1, 1}, 0, 0), false);
  EXPECT_TRUE(IsRefused(LowerAndRun(*KernelNodeOf(rows).op, {tile, five}, {rows.type()}, options),
                        "index 5 is out of range for 5 entries"));
  const Value loss = CrossEntropyLosses(Normal({1, 1, 5}), Integers({1, 1}, 0, 0));
  const std::vector<Array> operands = {Reference(Normal({1, 1, 2})), five,
                                       Reference(Normal({1, 1}))};
  EXPECT_TRUE(IsRefused(LowerAndRun(*KernelNodeOf(loss).op, operands, {loss.type()}, options),
                        "label 5 is out of range for 5 classes"));
}

TEST_P(TilesTest, TakesATileOfAnyTypeAndStrides) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kInt64, DType::kBool}) {
    Array whole = Reference(Integers({4, 5, 19}, 0, dtype == DType::kBool ? 1 : 200));
    whole.type.dtype = dtype;
    for (const int dim : {0, 1, 2}) {
      for (const MeshAxes axes : kAxes) {
        const auto op = ReshardOpOf({Resharding::Kind::kTakeTile, axes, {dim, whole.dim(dim)}});
        for (const MeshPlace& place : Group(axes)) {
          const Array own = Cut(whole, dim, place.Tile(MakeTiles(axes, whole.dim(dim))));
          const RunOptions options = {kArrangements[random_() % 4], false, {}, place};
          ASSERT_OK_AND_ASSIGN(const auto results, LowerAndRun(*op, {whole}, {own.type}, options));
          EXPECT_EQ(results[0].values, own.values);
        }
      }
    }
  }
}

}  // namespace
}  // namespace pipeshard
