// libFuzzer's entry points, for the target that `--target=NAME` names. With `--seeds=FOLDER` it
// first checks that target's seeds, and writes them there. scripts/fuzz.py runs this program.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "pipeshard/base/check.h"
#include "pipeshard/proto/checkpoint.pb.h"
#include "pipeshard/proto/onnx.pb.h"
#include "pipeshard/proto/plan.pb.h"
#include "tests/fuzz/mutator.h"
#include "tests/fuzz/reshape.h"
#include "tests/fuzz/seeds.h"
#include "tests/fuzz/support.h"
#include "tests/fuzz/targets.h"

#if GOOGLE_PROTOBUF_VERSION >= 4022000
#include "absl/log/globals.h"
#endif

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace pipeshard::fuzz {
namespace {

struct Target {
  absl::string_view name;
  absl::Status (*run)(absl::string_view input);
  Seeds (*seeds)();
  const google::protobuf::Message* format = nullptr;                // If its inputs are messages.
  void (*reshape)(google::protobuf::Message&, Mutator&) = nullptr;  // A change that knows them.
};

Target target;
int64_t accepted_inputs = 0;

Target TargetNamed(absl::string_view name) {
  const Target targets[] = {
      {"safetensors", FuzzSafetensors, SafetensorsSeeds},
      {"npy", FuzzNpy, NpySeeds},
      {"text", FuzzText, TextSeeds},
      {"cluster", FuzzCluster, ClusterSeeds},
      {"onnx", FuzzOnnx, OnnxSeeds, &onnx::ModelProto::default_instance(), RewireModel},
      {"plan", FuzzPlan, PlanSeeds, &proto::Plan::default_instance()},
      {"manifest", FuzzManifest, ManifestSeeds, &proto::Manifest::default_instance()},
      {"job", FuzzJob, JobSeeds, &proto::Plan::default_instance()},
      {"kernel", FuzzKernel, KernelSeeds, &proto::Kernel::default_instance(), ResizeKernel}};
  for (const Target& known : targets) {
    if (known.name == name) return known;
  }
  std::fputs("--target= must name a target of tests/fuzz/main.cc\n", stderr);
  std::exit(2);
}

void WriteSeeds(absl::string_view folder) {
  int number = 0;
  bool all_accepted = true;
  for (const std::string& seed : target.seeds()) {
    const std::string path = absl::StrCat(folder, "/seed-", number++);
    WriteFile(path, seed);
    const absl::Status status = target.run(seed);
    if (!status.ok()) std::fprintf(stderr, "%s: %s\n", path.c_str(), status.ToString().c_str());
    all_accepted = all_accepted && status.ok();
  }
  PIPESHARD_CHECK(all_accepted);
  executed_inputs = 0;
}

void Start(absl::Span<char* const> words) {
  // Protobuf logs each string that is not UTF-8.
#if GOOGLE_PROTOBUF_VERSION < 4022000
  static const google::protobuf::LogSilencer silencer;
#else
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
#endif
  absl::string_view name;
  absl::string_view seeds;
  for (absl::string_view word : words) {
    if (absl::ConsumePrefix(&word, "--target=")) name = word;
    if (absl::ConsumePrefix(&word, "--seeds=")) seeds = word;
  }
  target = TargetNamed(name);
  if (!seeds.empty()) WriteSeeds(seeds);
  std::atexit([] {
    const std::string counts = absl::StrCat("stat::accepted: ", accepted_inputs,
                                            "\nstat::run_on_a_device: ", executed_inputs, "\n");
    std::fputs(counts.c_str(), stderr);
  });
}

void Feed(absl::string_view input) {
  const absl::Status status = target.run(input);
  if (status.ok()) {
    ++accepted_inputs;
  } else if (!absl::IsInvalidArgument(status) || status.message().empty()) {
    std::fprintf(stderr, "not refused as bad input: %s\n", status.ToString().c_str());
    std::abort();
  }
}

// Returns false to leave the input to libFuzzer, whose changes know the comparisons that it saw.
bool Mutate(std::string& input, Mutator& mutator) {
  if (target.format == nullptr) {
    if (mutator.Below(4) > 0) return false;
    mutator.ChangeBytes(input);
    return true;
  }
  const std::unique_ptr<google::protobuf::Message> message(target.format->New());
  if (mutator.Below(8) == 0 || !Parse(input, *message)) return false;
  const bool reshapes = target.reshape != nullptr && mutator.Below(2) == 0;
  reshapes ? target.reshape(*message, mutator) : mutator.ChangeField(*message);
  input = message->SerializeAsString();
  return true;
}

}  // namespace
}  // namespace pipeshard::fuzz

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  pipeshard::fuzz::Start({*argv, static_cast<size_t>(*argc)});
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  pipeshard::fuzz::Feed({reinterpret_cast<const char*>(data), size});
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  pipeshard::fuzz::Mutator mutator(seed);
  std::string input(reinterpret_cast<const char*>(data), size);
  if (!pipeshard::fuzz::Mutate(input, mutator) || input.empty() || input.size() > max_size) {
    return LLVMFuzzerMutate(data, size, max_size);
  }
  std::memcpy(data, input.data(), input.size());
  return input.size();
}
