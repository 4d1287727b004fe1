// Feeds the fuzz targets with seeded mutations of good files, without coverage feedback.
//
//   fuzz_readers READER|all SEED RUNS|SECONDSs
//
// Each reader gets that many runs or seconds. After a crash, the file `input` in the folder that is
// printed first holds what caused it.
#include <sys/resource.h>
#include <unistd.h>

#include <cstdio>
#include <memory>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "pipeshard/base/check.h"
#include "pipeshard/base/stopwatch.h"
#include "pipeshard/proto/checkpoint.pb.h"
#include "pipeshard/proto/onnx.pb.h"
#include "pipeshard/proto/plan.pb.h"
#include "tests/fuzz/mutator.h"
#include "tests/fuzz/resize.h"
#include "tests/fuzz/seeds.h"
#include "tests/fuzz/support.h"

#if GOOGLE_PROTOBUF_VERSION >= 4022000
#include "absl/log/globals.h"
#endif

// The build gives each target's LLVMFuzzerTestOneInput one of these names.
using Target = int(const uint8_t* data, size_t size);
extern "C" Target fuzz_safetensors, fuzz_npy, fuzz_text, fuzz_cluster, fuzz_onnx, fuzz_plan,
    fuzz_manifest, fuzz_job, fuzz_kernel;

namespace pipeshard::fuzz {
namespace {

constexpr int kHangSeconds = 20;
constexpr rlim_t kMostMemory = rlim_t{4} << 30;

struct Reader {
  const char* name;
  Target* target;
  Seeds (*seeds)();
  const google::protobuf::Message* format = nullptr;                // If its files are messages.
  void (*reshape)(google::protobuf::Message&, Mutator&) = nullptr;  // A change that knows them.
};

struct Budget {
  int64_t amount = 0;
  bool is_seconds = false;
};

std::string Mutated(std::string bytes, const Reader& reader, Mutator& mutator) {
  const size_t changes = 1 + mutator.Below(3);
  if (reader.format != nullptr && mutator.Below(4) > 0) {
    const std::unique_ptr<google::protobuf::Message> message(reader.format->New());
    if (message->ParseFromString(bytes)) {
      for (size_t i = 0; i < changes; ++i) {
        const bool reshapes = reader.reshape != nullptr && mutator.Below(2) == 0;
        reshapes ? reader.reshape(*message, mutator) : mutator.ChangeField(*message);
      }
      return message->SerializeAsString();
    }
  }
  for (size_t i = 0; i < changes; ++i) mutator.ChangeBytes(bytes);
  return bytes;
}

// Returns whether the input was accepted.
bool Feed(const Reader& reader, const std::string& input) {
  WriteFile(ScratchPath("input"), input);
  const int64_t before = accepted_inputs;
  alarm(kHangSeconds);
  reader.target(reinterpret_cast<const uint8_t*>(input.data()), input.size());
  alarm(0);
  return accepted_inputs > before;
}

void Fuzz(const Reader& reader, uint64_t seed, Budget budget) {
  std::printf("%s: ", reader.name);
  std::fflush(stdout);
  const Seeds seeds = reader.seeds();
  for (const std::string& input : seeds) PIPESHARD_CHECK(Feed(reader, input));
  Mutator mutator(seed);
  const Stopwatch clock;
  int64_t runs = 0;
  int64_t accepted = 0;
  executed_inputs = 0;
  for (; (budget.is_seconds ? static_cast<int64_t>(clock.seconds()) : runs) < budget.amount;
       ++runs) {
    accepted += Feed(reader, Mutated(seeds[mutator.Below(seeds.size())], reader, mutator)) ? 1 : 0;
  }
  std::string outcome = absl::StrCat(runs, " runs, ", accepted, " accepted");
  if (executed_inputs > 0) absl::StrAppend(&outcome, ", ", executed_inputs, " executed");
  std::puts(outcome.c_str());
}

// Returns whether the words were understood.
bool Run(absl::string_view chosen, absl::string_view seed_text, absl::string_view budget_text) {
  Budget budget = {.is_seconds = absl::ConsumeSuffix(&budget_text, "s")};
  uint64_t seed = 0;
  if (!absl::SimpleAtoi(seed_text, &seed) || !absl::SimpleAtoi(budget_text, &budget.amount)) {
    return false;
  }
  const rlimit memory = {kMostMemory, kMostMemory};
  PIPESHARD_CHECK(setrlimit(RLIMIT_DATA, &memory) == 0);
  // Protobuf logs each string that is not UTF-8.
#if GOOGLE_PROTOBUF_VERSION < 4022000
  const google::protobuf::LogSilencer silencer;
#else
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
#endif
  std::printf("working in %s\n", ScratchPath("").c_str());
  const Reader readers[] = {
      {"safetensors", fuzz_safetensors, SafetensorsSeeds},
      {"npy", fuzz_npy, NpySeeds},
      {"text", fuzz_text, TextSeeds},
      {"cluster", fuzz_cluster, ClusterSeeds},
      {"onnx", fuzz_onnx, OnnxSeeds, &onnx::ModelProto::default_instance()},
      {"plan", fuzz_plan, PlanSeeds, &proto::Plan::default_instance()},
      {"manifest", fuzz_manifest, ManifestSeeds, &proto::Manifest::default_instance()},
      {"job", fuzz_job, JobSeeds, &proto::Plan::default_instance()},
      {"kernel", fuzz_kernel, KernelSeeds, &proto::Kernel::default_instance(), ResizeKernel}};
  bool has_run = false;
  for (const Reader& reader : readers) {
    if (chosen != "all" && chosen != reader.name) continue;
    Fuzz(reader, seed, budget);
    has_run = true;
  }
  return has_run;
}

}  // namespace
}  // namespace pipeshard::fuzz

int main(int argc, char** argv) {
  if (argc == 4 && pipeshard::fuzz::Run(argv[1], argv[2], argv[3])) return 0;
  std::fputs("usage: fuzz_readers READER|all SEED RUNS|SECONDSs\n", stderr);
  return 2;
}
