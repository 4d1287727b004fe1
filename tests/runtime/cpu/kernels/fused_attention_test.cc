// Attention in bfloat16 that keeps statistics for its gradient, which a GPU runs in fused kernels.
#include <array>
#include <cmath>
#include <functional>
#include <limits>

#include "pipeshard/compiler/ops/evaluate.h"
#include "tests/runtime/cpu/kernels/harness.h"
#include "tests/runtime/cpu/kernels/mask_programs.h"

namespace pipeshard {
namespace {

struct HeadSizes {
  int64_t batch, heads, key_heads, queries, keys, key_width, value_width;
};

using Visibility = std::function<bool(int64_t example, int64_t query, int64_t key)>;

class FusedAttentionTest : public KernelTest {
 protected:
  void ExpectBothPassesMatch(const HeadSizes& sizes, Attending attending, Value mask = {},
                             const std::vector<Value>& mask_inputs = {}) {
    const auto [b, h, g, s, t, d, e] = sizes;
    SCOPED_TRACE(
        absl::StrCat(s, " queries, ", t, " keys, width ", d, ", causal ", attending.causal));
    attending.scale /= std::sqrt(static_cast<float>(d));
    std::vector<Value> operands = {Normal({b, h, s, d}), Normal({b, g, t, d}),
                                   Normal({b, g, t, e})};
    for (Value& heads : operands) heads = Given(heads.type(), Rounded(Reference(heads)).values);
    attending.keeps_statistics = true;
    const Value y = Attend({operands[0], operands[1], operands[2], attending, mask, mask_inputs});
    ExpectNarrowMatches(KernelNodeOf(y), /*mask_at=*/mask.valid() ? 3 : -1);
    ExpectNarrowMatches(KernelNodeOf(GradientOf(y, 0, /*wanted_operands=*/3)),
                        /*mask_at=*/mask.valid() ? 4 : -1);
  }

  Value Mask(const Shape& shape, double hidden, const Visibility& is_seen) {
    std::vector<double> biases(NumElements(shape));
    for (int64_t i = 0; i < std::ssize(biases); ++i) {
      const int64_t row = i / shape[3];
      biases[i] = is_seen(row / shape[2], row % shape[2], i % shape[3]) ? 0 : hidden;
    }
    return Given({DType::kFloat32, shape}, biases);
  }

 private:
  static Array Rounded(Array array) {
    array.type.dtype = DType::kBFloat16;
    RoundToType(array);
    return array;
  }

  static bool IsStatistics(const TensorType& type) { return type.shape[3] == 1; }

  // Weights, results and their gradients are each rounded once.
  void ExpectNarrowMatches(const Node& node, int mask_at) {
    std::vector<Array> operands = ReferenceOperands(node);
    for (int i = 0; i < std::ssize(operands); ++i) {
      if (i != mask_at && IsFloat(operands[i].type.dtype) && !IsStatistics(operands[i].type))
        operands[i] = Rounded(operands[i]);
    }
    const std::vector<Array> expected = ReferenceResults(node);
    std::vector<TensorType> types;
    types.reserve(expected.size());
    for (const Array& result : expected) {
      types.push_back(IsStatistics(result.type) ? result.type : Rounded(result).type);
    }
    ASSERT_OK_AND_ASSIGN(const auto results, LowerAndRun(*node.op, operands, types, {}));
    for (size_t i = 0; i < results.size(); ++i) {
      const double error = IsStatistics(types[i]) ? 1e-4 : 0x1p-6 * LargestFinite(expected[i]);
      EXPECT_TRUE(IsClose(results[i], expected[i], 0, error))
          << "result " << i << " of " << node.op->ToString();
    }
  }
};

PIPESHARD_ON_EACH_TARGET(FusedAttentionTest);

TEST_P(FusedAttentionTest, TakesLengthsAndWidthsThatFillNoTile) {
  const std::vector<HeadSizes> cases = {{2, 2, 2, 5, 9, 8, 8},
                                        {1, 4, 2, 70, 35, 16, 24},
                                        {1, 2, 1, 33, 75, 72, 40},
                                        {1, 1, 1, 65, 65, 128, 128},
                                        {1, 1, 1, 9, 9, 5, 3}};
  for (const HeadSizes& sizes : cases) {
    for (const bool causal : {false, true}) ExpectBothPassesMatch(sizes, {1, causal});
  }
  ExpectBothPassesMatch(cases[1], {.scale = -1, .causal = true});
}

// A GPU gives these to cuDNN, but for a gradient that must be deterministic.
TEST_P(FusedAttentionTest, TakesLongSequences) {
  ExpectBothPassesMatch({2, 2, 2, 128, 128, 64, 64}, {.scale = 1, .causal = true});
  ExpectBothPassesMatch({1, 4, 2, 131, 197, 32, 32}, {.scale = 1, .causal = true});
  ExpectBothPassesMatch({1, 2, 1, 197, 131, 24, 16}, {.scale = 1, .causal = false});
  ExpectBothPassesMatch({1, 1, 1, 140, 140, 128, 128}, {.scale = 1, .causal = true});
  ExpectBothPassesMatch({1, 2, 1, 260, 260, 16, 16},
                        {.scale = 1, .causal = true, .deterministic = true});
}

// A query in the padding sees no key if the mask is infinite, and all keys alike if it is finite.
TEST_P(FusedAttentionTest, TakesPaddingOnEitherSide) {
  constexpr int64_t kLength = 140;
  const auto is_token = [](int64_t example, int64_t key) {
    return example == 0 ? key < 50 : key >= 70;
  };
  for (const float hidden : {-INFINITY, std::numeric_limits<float>::lowest(), -1e30F}) {
    SCOPED_TRACE(hidden);
    ExpectBothPassesMatch(
        {2, 2, 1, kLength, kLength, 8, 8}, {1, false},
        Mask({2, 1, kLength, kLength}, hidden, [&](auto example, auto query, auto key) {
          return key <= query && is_token(example, key);
        }));
    ExpectBothPassesMatch({2, 1, 1, kLength, kLength, 8, 8}, {1, true},
                          Mask({2, 1, 1, kLength}, hidden, [&](auto example, auto, auto key) {
                            return is_token(example, key);
                          }));
  }
}

// A GPU gives these to cuDNN as lengths, but for the last two, which come close to being padding.
TEST_P(FusedAttentionTest, TakesPaddingOnTheRight) {
  constexpr int64_t kLength = 270;
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  const HeadSizes sizes = {4, 2, 1, kLength, kLength, 16, 16};
  const Shape square = {4, 1, kLength, kLength};
  const auto is_token = [](int64_t example, int64_t /*query*/, int64_t key) {
    return key < std::array<int64_t, 4>{130, kLength, 1, 64}[example];
  };
  const auto is_past_token = [&](int64_t example, int64_t query, int64_t key) {
    return key <= query && is_token(example, query, key);
  };
  ExpectBothPassesMatch(sizes, {1, false}, Mask(square, kLowest, is_past_token));
  ExpectBothPassesMatch(sizes, {1, true}, Mask({4, 1, 1, kLength}, -INFINITY, is_token));
  ExpectBothPassesMatch({4, 2, 2, 140, kLength, 16, 16}, {1, false},
                        Mask({4, 1, 1, kLength}, kLowest, is_token));
  ExpectBothPassesMatch(sizes, {1, false}, Mask(square, -1, is_past_token));
  ExpectBothPassesMatch(sizes, {1, false},
                        Mask(square, kLowest, [&](auto example, auto query, auto key) {
                          return is_past_token(example, query, key) != (query == 9 && key == 10);
                        }));
}

// A GPU gives these to cuDNN as offsets.
TEST_P(FusedAttentionTest, TakesPackedRows) {
  constexpr int64_t kLength = 270;
  const auto document = [](int64_t example, int64_t position) {
    return example == 0 ? 0 : (position >= 1) + (position >= 140);
  };
  const Visibility is_in_document = [&](int64_t example, int64_t query, int64_t key) {
    return document(example, query) == document(example, key);
  };
  const Shape shape = {2, 1, kLength, kLength};
  ExpectBothPassesMatch({2, 2, 1, kLength, kLength, 16, 16}, {1, true},
                        Mask(shape, -INFINITY, is_in_document));
  ExpectBothPassesMatch({2, 2, 2, kLength, kLength, 16, 16}, {1, false},
                        Mask(shape, -1e38, [&](auto example, auto query, auto key) {
                          return key <= query && is_in_document(example, query, key);
                        }));
}

TEST_P(FusedAttentionTest, TakesWindowsPackedDocumentsAndBiases) {
  constexpr int64_t kLength = 200;
  const HeadSizes sizes = {1, 2, 1, kLength, kLength, 8, 8};
  const Shape shape = {1, 1, kLength, kLength};
  ExpectBothPassesMatch(sizes, {1, true}, Mask(shape, -1e4, [](auto, auto query, auto key) {
                          return query - key < 20;
                        }));
  ExpectBothPassesMatch(sizes, {1, false}, Mask(shape, -1e9, [](auto, auto query, auto key) {
                          return query / 130 == key / 130;
                        }));
  ExpectBothPassesMatch({2, 2, 2, 70, 66, 8, 8}, {1, true}, Normal({1, 2, 70, 66}, 0, 3));
}

TEST_P(FusedAttentionTest, TakesAMasksProgram) {
  constexpr int64_t kLength = 200;
  std::vector<double> documents(kLength, 0);
  std::fill(documents.begin() + 130, documents.end(), 1);
  for (const bool causal : {false, true}) {
    ExpectBothPassesMatch({1, 2, 1, kLength, kLength, 8, 8},
                          {.causal = causal, .mask = ComparingMask(proto::FN_EQUAL, -1e30)}, {},
                          {Given({DType::kInt64, {kLength, 1}}, documents),
                           Given({DType::kInt64, {kLength}}, documents)});
  }
}

}  // namespace
}  // namespace pipeshard
