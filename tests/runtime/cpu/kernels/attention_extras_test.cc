// Attention with a mask's program, a soft cap, sinks, dropout, or only some of the queries.
#include <cmath>
#include <limits>

#include "tests/runtime/cpu/kernels/harness.h"
#include "tests/runtime/cpu/kernels/mask_programs.h"

namespace pipeshard {
namespace {

class AttentionExtrasTest : public KernelTest {
 protected:
  AttentionParts Heads(int64_t queries, int64_t keys, bool causal) {
    return {Normal({2, 4, queries, 5}),
            Normal({2, 2, keys, 5}),
            Normal({2, 2, keys, 3}),
            {.scale = 0.25, .causal = causal}};
  }

  // A number for each token of two rows, along the queries (2) or the keys (3).
  Value PerToken(int dim, int64_t length, const std::function<int64_t(int64_t, int64_t)>& number) {
    Shape shape = {2, 1, 1, 1};
    shape[dim] = length;
    std::vector<double> values(2 * length);
    for (int64_t i = 0; i < 2 * length; ++i)
      values[i] = static_cast<double>(number(i / length, i % length));
    return Given({DType::kInt64, shape}, values);
  }

  void PackDocuments(AttentionParts& parts, double hidden) {
    const auto document = [](int64_t row, int64_t token) { return token / (row == 0 ? 70 : 9); };
    parts.attending.mask = ComparingMask(proto::FN_EQUAL, hidden);
    parts.mask_inputs = {PerToken(2, parts.query.dim(2), document),
                         PerToken(3, parts.key.dim(2), document)};
  }

  DropoutDraw Draw(double rate) {
    return {Given({DType::kInt64, {}}, {12345}), Given({DType::kFloat32, {}}, {rate})};
  }

  void ExpectBothPassesMatch(const AttentionParts& parts) {
    const Value y = Attend(parts);
    ExpectMatches(y);
    ExpectMatches(GradientOf(y, 0));
  }
};

PIPESHARD_ON_EACH_TARGET(AttentionExtrasTest);

// The last queries have no key in their document.
TEST_P(AttentionExtrasTest, AProgramPacksDocuments) {
  for (const double hidden : {-INFINITY, std::numeric_limits<float>::lowest(), -3.0F}) {
    for (const bool causal : {false, true}) {
      AttentionParts parts = Heads(150, 135, causal);
      parts.attending.keeps_statistics = causal;
      PackDocuments(parts, hidden);
      ExpectBothPassesMatch(parts);
    }
  }
}

TEST_P(AttentionExtrasTest, AProgramSlidesAWindow) {
  AttentionParts parts = Heads(140, 140, /*causal=*/true);
  parts.attending.mask = ComparingMask(proto::FN_LESS, -1e30);
  parts.mask_inputs = {PerToken(2, 140, [](auto row, auto token) { return token - 3 - 40 * row; }),
                       PerToken(3, 140, [](auto /*row*/, auto token) { return token; })};
  ExpectBothPassesMatch(parts);
}

TEST_P(AttentionExtrasTest, TakesEachSetOfCapSinksAndDropout) {
  for (int extras = 1; extras < 8; ++extras) {
    SCOPED_TRACE(extras);
    AttentionParts parts = Heads(37, 41, /*causal=*/extras % 3 == 0);
    if ((extras & 1) != 0) parts.attending.soft_cap = 1.5;
    if ((extras & 2) != 0) parts.sinks = Normal({1, 4, 1, 1});
    if ((extras & 4) != 0) parts.dropout = Draw(0.3);
    ExpectBothPassesMatch(parts);
    PackDocuments(parts, -INFINITY);
    ExpectBothPassesMatch(parts);
  }
}

// The reference has the same queries, and their causality as a bias.
TEST_P(AttentionExtrasTest, ADevicesQueriesKeepTheirPositions) {
  constexpr int64_t kPeriod = 50;
  constexpr int64_t kKeys = 3 * kPeriod;
  proto::Tiles tiles;
  tiles.set_axes(OnlyAxis(0));
  tiles.set_size(kPeriod);
  for (int position = 0; position < 3; ++position) {
    const RunOptions options = {.tiles = tiles, .place = {{3}, position}};
    const Interval own = options.place.Tile(tiles);
    std::vector<double> biases;
    for (int64_t query = 0; query < kKeys; ++query) {
      if (query % kPeriod < own.begin || query % kPeriod >= own.end) continue;
      for (int64_t key = 0; key < kKeys; ++key) biases.push_back(key <= query ? 0 : -INFINITY);
    }
    AttentionParts parts = Heads(3 * own.size(), kKeys, /*causal=*/true);
    const Value y = Attend(parts);
    parts.attending.causal = false;
    parts.bias = Given({DType::kFloat32, {3 * own.size(), kKeys}}, biases);
    const Value biased = Attend(parts);
    for (const auto& [got, want] :
         {std::pair(y, biased), {GradientOf(y, 0), GradientOf(biased, 0, 3)}}) {
      std::vector<Array> operands = ReferenceOperands(KernelNodeOf(want));
      operands.pop_back();
      const std::vector<Array> expected = ReferenceResults(KernelNodeOf(want));
      std::vector<TensorType> types(expected.size());
      std::ranges::transform(expected, types.begin(), &Array::type);
      ASSERT_OK_AND_ASSIGN(const auto results,
                           LowerAndRun(*KernelNodeOf(got).op, operands, types, options));
      for (size_t i = 0; i < results.size(); ++i)
        EXPECT_TRUE(IsClose(results[i], expected[i], 0, Float32Error(expected[i]))) << position;
    }
  }
}

}  // namespace
}  // namespace pipeshard
