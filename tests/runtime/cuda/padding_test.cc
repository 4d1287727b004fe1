// Which masks cuDNN gets as lengths.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <functional>

#include "pipeshard/runtime/cuda/driver/resources.h"
#include "pipeshard/runtime/cuda/kernels/attention/flash.h"

namespace pipeshard::cuda {
namespace {

using testing::ElementsAre;

constexpr int kExamples = 2;
constexpr int kPositions = 70;

using BiasAt = std::function<float(int example, int query, int key)>;

// The kind, and each example's length.
std::vector<int> Survey(const BiasAt& bias_at, bool causal = false) {
  constexpr int kRows = kExamples * kPositions;
  struct Memory {
    float bias[kRows][kPositions];
    float offsets[kRows];
    int prefixes[kRows];
    int kind;
    int query_lengths[kExamples];
    int key_lengths[kExamples];
    Cell cells[kRows];
  };
  Resources resources(0);
  auto& memory = *reinterpret_cast<Memory*>(resources.AllocatePinned(sizeof(Memory)).value());
  for (int row = 0; row < kRows; ++row) {
    for (int key = 0; key < kPositions; ++key) {
      memory.bias[row][key] = bias_at(row / kPositions, row % kPositions, key);
    }
  }
  const ScoreMask mask = {.queries = kPositions,
                          .keys = kPositions,
                          .causal = causal,
                          .bias = {memory.bias},
                          .strides = {int64_t{kPositions} * kPositions, 0, kPositions, 1},
                          .examples = kExamples,
                          .heads = 1,
                          .offsets = memory.offsets,
                          .cells = memory.cells,
                          .prefixes = memory.prefixes};
  cudaStream_t stream = resources.CreateStream(/*urgent=*/false).value();
  EXPECT_EQ(LaunchMaskSurvey(mask, stream), cudaSuccess);
  EXPECT_EQ(LaunchPaddingSurvey(
                {mask, kExamples, &memory.kind, memory.query_lengths, memory.key_lengths}, stream),
            cudaSuccess);
  EXPECT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
  EXPECT_THAT(memory.query_lengths, testing::Each(kPositions));
  return {memory.kind, memory.key_lengths[0], memory.key_lengths[1]};
}

float Padding(int example, int /*query*/, int key) { return example == 1 || key < 9 ? 0 : -3e38F; }

float CausalPadding(int example, int query, int key) {
  return key <= query ? Padding(example, query, key) : -INFINITY;
}

TEST(PaddingTest, FindsTheLengths) {
  EXPECT_THAT(Survey(Padding), ElementsAre(kPadding, 9, kPositions));
  EXPECT_THAT(Survey(Padding, /*causal=*/true), ElementsAre(kCausalAndPadding, 9, kPositions));
  EXPECT_THAT(Survey(CausalPadding), ElementsAre(kCausalAndPadding, 9, kPositions));
}

TEST(PaddingTest, OneOtherElementMakesItAnyMask) {
  struct Change {
    int example, query, key;
    float bias;
  };
  for (const BiasAt padding : {Padding, CausalPadding}) {
    for (const Change change :
         {Change{0, 20, 9, 0}, Change{0, 20, 66, 0}, Change{0, 69, 9, 0}, Change{0, 5, 30, -1e4F},
          Change{0, 5, 30, NAN}, Change{1, 0, 0, -INFINITY}, Change{1, 65, 64, 0.5F}}) {
      const auto changed = [&](int example, int query, int key) {
        return example == change.example && query == change.query && key == change.key
                   ? change.bias
                   : padding(example, query, key);
      };
      EXPECT_EQ(Survey(changed)[0], kAnyMask) << change.query << ", " << change.key;
    }
  }
}

TEST(PaddingTest, AnExampleWithoutKeysMakesItAnyMask) {
  EXPECT_EQ(Survey([](int example, int, int) { return example == 0 ? 0 : -INFINITY; })[0],
            kAnyMask);
}

TEST(PaddingTest, ClearsTheGradientsOfHiddenKeys) {
  constexpr int kHeads = 3;
  constexpr int kWidth = 8;
  struct Memory {
    uint16_t gradients[kExamples][kPositions][2][kHeads][kWidth];
    int lengths[kExamples];
  };
  Resources resources(0);
  auto& memory = *reinterpret_cast<Memory*>(resources.AllocatePinned(sizeof(Memory)).value());
  constexpr int kOfAKey = 2 * kHeads * kWidth;
  const absl::Span<uint16_t> all(memory.gradients[0][0][0][0],
                                 size_t{kExamples} * kPositions * kOfAKey);
  std::ranges::fill(all, 1);
  memory.lengths[0] = 9;
  memory.lengths[1] = 65;
  const auto rows = [&](int part) {
    return HeadRows{memory.gradients[0][0][part][0], int64_t{kPositions} * kOfAKey, kWidth, kOfAKey,
                    kWidth};
  };
  const FlashAttention attention = {.examples = kExamples,
                                    .key_heads = kHeads,
                                    .mask = {.keys = kPositions},
                                    .dk = rows(0),
                                    .dv = rows(1)};
  cudaStream_t stream = resources.CreateStream(/*urgent=*/false).value();
  ASSERT_EQ(LaunchKeyClearing(attention, memory.lengths, stream), cudaSuccess);
  ASSERT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
  for (int i = 0; i < std::ssize(all); ++i) {
    const int key = i / kOfAKey;
    ASSERT_EQ(all[i], key % kPositions < memory.lengths[key / kPositions] ? 1 : 0) << i;
  }
}

}  // namespace
}  // namespace pipeshard::cuda
