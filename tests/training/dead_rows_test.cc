// Padding and ignored labels are skipped, and rows are balanced, on any layout.
#include "pipeshard/compiler/llama.h"
#include "pipeshard/compiler/ops.h"
#include "pipeshard/compiler/ops/internal.h"
#include "tests/support/status_matchers.h"
#include "tests/training/oracle.h"

namespace pipeshard {
namespace {

// Each row has a prompt, an answer and padding.
NamedArrays Chats(int64_t rows, int64_t length) {
  Array mask({DType::kInt64, {rows, length}});
  Array labels = mask;
  for (int64_t i = 0; i < mask.size(); ++i) {
    const int64_t place = i % length;
    mask[i] = place < (i / length * 7 % length) + 1 ? 1 : 0;
    labels[i] = mask[i] == 1 && place > 1 ? static_cast<double>(i % 5) : -100;
  }
  return {{"attention_mask", mask}, {"labels", labels}};
}

TEST(DeadRows, APaddedLlamaTrainsAsUnsplit) {
  const LlamaConfig config = {.layers = 2,
                              .hidden = 16,
                              .heads = 2,
                              .kv_heads = 2,
                              .ffn = 16,
                              .seq = 16,
                              .vocab = 16,
                              .mask = 1};
  std::vector<TestLayout> layouts = {
      {{1, 1}, {.microbatches = 1}},
      {{1, 2}, {.microbatches = 2, .sharding = Sharding::kZero1}},
      {{1, 2}, {.microbatches = 1, .sharding = Sharding::kTensor}},
      {{2, 1}, {.stages = 2, .microbatches = 3, .recompute = Recompute::kAll}}};
  for (unsigned seed = 0; seed < 3; ++seed) layouts.push_back({{1, 4}, {.stages = 1}, 0, seed});
  ExpectAsUnsplit({{BuildLlama(config, 6).value(), NextToken{}, Sgd{.lr = 0.01}}, Chats(6, 16)},
                  layouts);
}

TEST(DeadRows, APaddedMixtureTrainsAsUnsplit) {
  using enum Sharding;
  const LlamaConfig config = {.layers = 2,
                              .hidden = 8,
                              .heads = 2,
                              .ffn = 6,
                              .seq = 8,
                              .vocab = 11,
                              .mask = 1,
                              .experts = 5};
  std::vector<TestLayout> layouts = {
      {{1, 1}, {.microbatches = 1}},
      {{1, 2}, {.stages = 1, .microbatches = 1, .sharding = kExpert}},
      {{1, 4}, {.stages = 2, .microbatches = 2, .sharding = kExpert, .recompute = Recompute::kAll}},
      {{1, 4}, {.microbatches = 1, .axes = {{kExpert, 2}, {kContext, 2}}}},
      {{3, 1}, {.stages = 1, .microbatches = 2, .sharding = kExpert}}};
  layouts.back().has_slow_links = true;
  ExpectAsUnsplit({{BuildLlama(config, 6).value(), NextToken{}, Sgd{.lr = 0.01}}, Chats(6, 8)},
                  layouts);
}

TEST(DeadRows, APickedTokenTrainsAsUnsplit) {
  constexpr int64_t kRows = 6;
  constexpr int64_t kLength = 8;
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {kRows, kLength, 4}});
  const Value mask = graph.Input("attention_mask", {DType::kInt64, {kRows, kLength}});
  const Value hidden = Linear(Tanh(Linear(x, graph.Weight("first", {4, 4}, {}))),
                              graph.Weight("second", {4, 4}, {}));
  const Value last = Cast(Sum(Cast(mask, DType::kFloat32), {1}), DType::kInt64) + -1.0;
  const Value picked = GatherRows(hidden, last, /*wrap_negative=*/false);
  graph.Output("loss", Sum(picked * picked, {0, 1, 2}));
  NamedArrays given = Chats(kRows, kLength);
  given.erase("labels");
  std::vector<TestLayout> layouts = {
      {{2, 1}, {.stages = 2, .microbatches = 3}},
      {{1, 2}, {.stages = 1, .microbatches = 2, .sharding = Sharding::kData}}};
  for (unsigned seed = 0; seed < 3; ++seed) layouts.push_back({{1, 4}, {.stages = 1}, 0, seed});
  ExpectAsUnsplit({{graph, ModelLoss{}, Sgd{.lr = 0.01}}, given}, layouts);
}

TEST(DeadRows, AReorderedRowKeepsItsDropoutItsOwnWeightAndItsPlaceInAJoin) {
  constexpr int64_t kRows = 6;
  constexpr int64_t kLength = 8;
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {kRows, kLength, 4}});
  const Value mask = graph.Input("attention_mask", {DType::kInt64, {kRows, kLength}});
  const Value hidden = Dropout(Linear(x, graph.Weight("w", {4, 4}, {})), 0.5) *
                       graph.Weight("of rows", {kRows, 1, 1}, {});
  const Value pooled = Reshape(
      Sum(hidden * Reshape(Cast(mask, DType::kFloat32), {kRows, kLength, 1}), {1}), {kRows, 4});
  const Value pairs = Slice(pooled, 0, 0, kRows / 2) - Slice(pooled, 0, kRows / 2, kRows);
  graph.Output("loss", Sum(pairs * pairs, {0, 1}));
  NamedArrays given = Chats(kRows, kLength);
  given.erase("labels");
  ExpectAsUnsplit({{graph, ModelLoss{}, Sgd{.lr = 0.01}}, given},
                  {{{1, 1}, {.microbatches = 1}}, {{1, 2}, {.stages = 1, .microbatches = 3}}});
}

TEST(DeadRows, AMaskAcrossTheRowsStillAllowsMicrobatches) {
  constexpr int64_t kRows = 4;
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {kRows, kRows, 2}});
  const Value mask = graph.Input("mask", {DType::kInt64, {kRows, kRows}});
  const Value y = Linear(x, graph.Weight("w", {2, 2}, {}));
  const Value squares = Reshape(Sum(y * y, {2}), {kRows, kRows});
  graph.Output("loss", Sum(Transpose(squares, {1, 0}) * Cast(mask, DType::kFloat32), {0, 1}));
  ExpectAsUnsplit({{graph, ModelLoss{}, Sgd{.lr = 0.01}}},
                  {{{1, 1}, {.microbatches = 2}}, {{1, 2}, {.stages = 1, .microbatches = 1}}});
}

TEST(DeadRows, LogitsInBlocksGiveTheSameGradients) {
  constexpr int64_t kRows = 3;
  constexpr int64_t kLength = 200;
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {kRows, kLength, 2}});
  const Value hidden = Tanh(Linear(x, graph.Weight("hidden", {2, 2}, {})));
  graph.Output("logits", Linear(hidden, graph.Weight("head", {1024, 2}, {}),
                                graph.Weight("bias", {1024}, {})));
  NamedArrays given = Chats(kRows, kLength);
  given.erase("attention_mask");
  for (int64_t i = 300; i < 590; ++i) given.at("labels")[i] = static_cast<double>(i);
  ExpectAsUnsplit({{graph, CrossEntropy{}, Sgd{.lr = 0.01}}, given, /*steps=*/1},
                  {{{1, 1}, {.microbatches = 1, .recompute = Recompute::kAll}}});
}

}  // namespace
}  // namespace pipeshard
