// Which masks cuDNN gets as lengths and offsets.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <functional>

#include "pipeshard/runtime/cuda/driver/resources.h"
#include "pipeshard/runtime/cuda/kernels/attention/documents.h"

namespace pipeshard::cuda {
namespace {

using testing::ElementsAre;

constexpr int kExamples = 2;
constexpr int kPositions = 70;

using BiasAt = std::function<float(int example, int query, int key)>;

constexpr int kRows = kExamples * kPositions;
constexpr int kMostDocuments = 5;
constexpr int kPacked = 3;

struct Surveyed {
  float bias[kRows][kPositions];
  float offsets[kRows];
  int prefixes[kRows];
  int starts[kRows];
  int kind;
  int query_lengths[kExamples];
  int key_lengths[kExamples];
  int document_lengths[kMostDocuments];
  int64_t document_offsets[3][kMostDocuments + 1];
  Cell cells[kRows];
};

// With one mask, the examples share it.
Surveyed SurveyAll(const BiasAt& bias_at, bool causal = false, int masks = kExamples) {
  Resources resources(0);
  auto& memory = *reinterpret_cast<Surveyed*>(resources.AllocatePinned(sizeof(Surveyed)).value());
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
                          .examples = masks,
                          .heads = 1,
                          .offsets = memory.offsets,
                          .cells = memory.cells,
                          .prefixes = memory.prefixes,
                          .starts = memory.starts};
  cudaStream_t stream = resources.CreateStream(/*urgent=*/false).value();
  EXPECT_EQ(LaunchMaskSurvey(mask, stream), cudaSuccess);
  EXPECT_EQ(LaunchPaddingSurvey(
                {mask, kExamples, &memory.kind, memory.query_lengths, memory.key_lengths}, stream),
            cudaSuccess);
  auto& lists = memory.document_offsets;
  EXPECT_EQ(LaunchDocumentSurvey({.mask = mask,
                                  .examples = kExamples,
                                  .most = kMostDocuments,
                                  .kind = &memory.kind,
                                  .packed_kind = kPacked,
                                  .lengths = memory.document_lengths,
                                  .offsets = {{lists[0], 100}, {lists[1], 10}, {lists[2], 1}}},
                                 stream),
            cudaSuccess);
  EXPECT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
  EXPECT_THAT(memory.query_lengths, testing::Each(kPositions));
  return memory;
}

// The kind, and each example's length.
std::vector<int> Survey(const BiasAt& bias_at, bool causal = false) {
  const Surveyed found = SurveyAll(bias_at, causal);
  return {found.kind, found.key_lengths[0], found.key_lengths[1]};
}

// The first example has three, which begin at 0, 1 and 66.
float Documents(int example, int query, int key) {
  const auto document = [](int position) { return (position >= 1) + (position >= 66); };
  return example == 1 || document(query) == document(key) ? 0 : -3e38F;
}

float CausalDocuments(int example, int query, int key) {
  return key <= query ? Documents(example, query, key) : -INFINITY;
}

float Padding(int example, int /*query*/, int key) { return example == 1 || key < 9 ? 0 : -3e38F; }

float CausalPadding(int example, int query, int key) {
  return key <= query ? Padding(example, query, key) : -INFINITY;
}

struct Change {
  int example, query, key;
  float bias;
};

BiasAt Changed(const BiasAt& bias_at, Change change) {
  return [=](int example, int query, int key) {
    return example == change.example && query == change.query && key == change.key
               ? change.bias
               : bias_at(example, query, key);
  };
}

TEST(PaddingTest, FindsTheLengths) {
  EXPECT_THAT(Survey(Padding), ElementsAre(kPadding, 9, kPositions));
  EXPECT_THAT(Survey(Padding, /*causal=*/true), ElementsAre(kCausalAndPadding, 9, kPositions));
  EXPECT_THAT(Survey(CausalPadding), ElementsAre(kCausalAndPadding, 9, kPositions));
}

TEST(PaddingTest, OneOtherElementMakesItAnyMask) {
  for (const BiasAt padding : {Padding, CausalPadding}) {
    for (const Change change :
         {Change{0, 20, 9, 0}, Change{0, 20, 66, 0}, Change{0, 69, 9, 0}, Change{0, 5, 30, -1e4F},
          Change{0, 5, 30, NAN}, Change{1, 0, 0, -INFINITY}, Change{1, 65, 64, 0.5F}}) {
      EXPECT_EQ(Survey(Changed(padding, change))[0], kAnyMask)
          << change.query << ", " << change.key;
    }
  }
}

TEST(PaddingTest, AnExampleWithoutKeysMakesItAnyMask) {
  EXPECT_EQ(Survey([](int example, int, int) { return example == 0 ? 0 : -INFINITY; })[0],
            kAnyMask);
}

TEST(PackingTest, FindsTheDocuments) {
  for (const Surveyed& found :
       {SurveyAll(Documents, /*causal=*/true), SurveyAll(CausalDocuments)}) {
    EXPECT_EQ(found.kind, kPacked);
    EXPECT_THAT(found.document_lengths, ElementsAre(1, 65, 4, 70, 0));
    EXPECT_THAT(found.document_offsets[0], ElementsAre(0, 100, 6600, 7000, 14000, 14000));
    EXPECT_THAT(found.document_offsets[2], ElementsAre(0, 1, 66, 70, 140, 140));
  }
  const auto halves = [](int, int query, int key) {
    return query / 40 == key / 40 ? 0 : -INFINITY;
  };
  EXPECT_THAT(SurveyAll(halves, /*causal=*/true, /*masks=*/1).document_lengths,
              ElementsAre(40, 30, 40, 30, 0));
}

TEST(PackingTest, LeavesOtherMasksToOurKernels) {
  EXPECT_EQ(SurveyAll(Documents).kind, kAnyMask);
  EXPECT_EQ(SurveyAll(CausalDocuments, /*causal=*/false, /*masks=*/1).kind, kAnyMask);  // Six.
  const auto window = [](int, int query, int key) { return query - key < 30 ? 0 : -INFINITY; };
  EXPECT_EQ(SurveyAll(window, /*causal=*/true).kind, kAnyMask);
  for (const Change change :
       {Change{0, 20, 0, 0}, Change{0, 20, 21, 0}, Change{0, 67, 65, 0}, Change{0, 20, 9, -1},
        Change{0, 20, 9, NAN}, Change{0, 20, 9, -INFINITY}, Change{0, 20, 20, -INFINITY},
        Change{1, 69, 0, -INFINITY}}) {
    EXPECT_EQ(SurveyAll(Changed(CausalDocuments, change)).kind, kAnyMask)
        << change.query << ", " << change.key;
  }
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
