#include "absl/strings/strip.h"
#include "pipeshard/base/safetensors.h"
#include "pipeshard/compiler/gpt.h"
#include "pipeshard/compiler/llama.h"
#include "pipeshard/plan/state/state_reader.h"
#include "tests/compiler/import/onnx/support.h"
#include "tests/support/whole_safetensors.h"

namespace pipeshard {
namespace {

// With the data and the weights of a case that PyTorch exported.
void ExpectOutputOf(const std::string& name, const Graph& built) {
  const std::string folder = PIPESHARD_CASES_DIR "/" + name + "/";
  ASSERT_OK_AND_ASSIGN(NamedTensors given, ReadSafetensors(folder + "data.safetensors"));
  ASSERT_OK_AND_ASSIGN(const Graph exported, ImportOnnx(folder + "model.onnx", {.batch = 16}));
  StateReader reader(folder + "model.onnx");
  for (const StateEntry& entry : ModuleOf(exported).tables().state) {
    const proto::State& state = entry.description;
    ASSERT_OK_AND_ASSIGN(const Tensor flat, reader.Read(state, {0, NumElements(state.shape())}));
    Tensor& weight = given[std::string(absl::StripPrefix(state.name(), "model."))];
    weight = Tensor(StoredType(state));
    std::ranges::copy(flat.bytes(), weight.bytes().begin());
  }
  given["transformer.wte.weight"] = given.at("lm_head.weight");  // Where they are tied.
  ASSERT_OK_AND_ASSIGN(const Array output, Forward(ModuleOf(built), given));
  ASSERT_OK_AND_ASSIGN(const NamedTensors expected, ReadSafetensors(folder + "output.safetensors"));
  EXPECT_TRUE(AreClose(output, Array(expected.at("output")), 2e-5));
}

TEST(Gpt, WithGpt2sWeightsItGivesGpt2sOutput) {
  ASSERT_OK_AND_ASSIGN(const GptConfig config, ParseGptConfig("hidden=32, seq=16,vocab=101"));
  ExpectOutputOf("gpt2", BuildGpt(config, 16).value());
}

TEST(Llama, WithLlamasWeightsItGivesLlamasOutput) {
  ASSERT_OK_AND_ASSIGN(const LlamaConfig config,
                       ParseLlamaConfig("hidden=32,kv_heads=2,ffn=56,seq=16,vocab=96"));
  ExpectOutputOf("llama", BuildLlama(config, 16).value());
}

TEST(Llama, BadConfigsAreRefused) {
  EXPECT_TRUE(IsRefused(ParseLlamaConfig("heads=4,kv_heads=3"), "must divide"));
  EXPECT_TRUE(IsRefused(ParseLlamaConfig("hidden=12,heads=4"), "even"));
  EXPECT_TRUE(IsRefused(ParseLlamaConfig("mask=2"), "mask"));
}

TEST(Gpt, ALargeModelIsOnlyDescribed) {
  ASSERT_OK_AND_ASSIGN(const Graph graph, BuildGpt({48, 8192, 64, 1024, 51200}, 1024));
  int64_t weights = 0;
  for (const StateEntry& state : ModuleOf(graph).tables().state) {
    weights += NumElements(state.description.shape());
  }
  constexpr int64_t kHidden = 8192;
  EXPECT_EQ(weights, (48 * (12 * kHidden + 13) + 51200 + 1024 + 2) * kHidden);
}

TEST(Gpt, BadConfigsAreRefused) {
  EXPECT_TRUE(IsRefused(ParseGptConfig("depth=2"), "'depth' is not one of"));
  EXPECT_TRUE(IsRefused(ParseGptConfig("layers"), "layers must be a whole number"));
  EXPECT_TRUE(IsRefused(ParseGptConfig("layers=1.5"), "not '1.5'"));
  EXPECT_TRUE(IsRefused(ParseGptConfig("layers=1025"), "from 1 to 1024"));
  EXPECT_TRUE(IsRefused(ParseGptConfig("seq=8,seq=8"), "twice"));
  EXPECT_TRUE(IsRefused(ParseGptConfig("hidden=10,heads=4"), "must divide"));
  EXPECT_TRUE(IsRefused(BuildGpt({.heads = 0}, 1), "heads"));
  EXPECT_TRUE(IsRefused(BuildGpt({}, 0), "at least 1"));
  EXPECT_TRUE(IsRefused(BuildGpt({}, int64_t{1} << 62), "too large"));
}

}  // namespace
}  // namespace pipeshard
