#include "absl/strings/match.h"
#include "pipeshard/base/check.h"
#include "pipeshard/base/safetensors.h"
#include "pipeshard/base/status.h"
#include "pipeshard/compiler/onnx.h"
#include "pipeshard/launcher/data/dataset.h"
#include "pipeshard/launcher/job.h"
#include "pipeshard/mesh/cluster_file.h"
#include "pipeshard/plan/query/plan_access.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/plan/state/checkpoint_manifest.h"
#include "tests/fuzz/seeds.h"
#include "tests/fuzz/support.h"
#include "tests/fuzz/targets.h"
#include "tests/support/whole_safetensors.h"

namespace pipeshard::fuzz {
namespace {

proto::Plan PlanOfTokens() {
  proto::Plan plan;
  plan.set_batch(2);
  plan.set_loss("cross-entropy");
  for (const char* name : {"ids", kLabelsInput}) {
    proto::Input& input = *plan.add_inputs();
    input.set_name(name);
    input.set_type(proto::INT64);
    input.add_shape(2);
    input.add_shape(4);
    input.mutable_range()->set_limit(256);
  }
  return plan;
}

// Reads the contents, as a file of that name, into batches of two rows of four tokens.
absl::Status ReadAsData(absl::string_view name, absl::string_view contents) {
  static const proto::Plan plan = PlanOfTokens();
  WriteFile(ScratchPath(name), contents);
  ASSIGN_OR_RETURN(std::vector<DataFile> files, OpenDataFiles({ScratchPath(name)}));
  ASSIGN_OR_RETURN(const Dataset data, Dataset::Create(std::move(files), plan, /*shuffle_seed=*/1));
  RETURN_IF_ERROR(data.CheckFirstRows(data.batches()));
  RETURN_IF_ERROR(data.ReadBatch(data.batches()).status());
  RETURN_IF_ERROR(data.ReadBatchOfOnePass(data.batches() - 1).status());
  return data.Identity().status();
}

std::string WithLength(absl::string_view header_and_data) {
  const uint64_t length = std::min(header_and_data.find('\0'), header_and_data.size());
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length))
      .append(header_and_data.data(), header_and_data.size());
}

}  // namespace

absl::Status FuzzSafetensors(absl::string_view input) {
  const std::string file = absl::StartsWith(input, "{") ? WithLength(input) : std::string(input);
  absl::Status status = ReadAsData("data.safetensors", file);
  status.Update(ReadSafetensors(ScratchPath("data.safetensors")).status());
  return status;
}

absl::Status FuzzNpy(absl::string_view input) { return ReadAsData("tokens.npy", input); }

absl::Status FuzzText(absl::string_view input) { return ReadAsData("book.txt", input); }

absl::Status FuzzCluster(absl::string_view input) {
  ASSIGN_OR_RETURN(const auto cluster, ParseCluster(input));
  const std::string printed = PrintCluster(cluster);
  PIPESHARD_CHECK(PrintCluster(ParseCluster(printed).value()) == printed);
  return absl::OkStatus();
}

absl::Status FuzzOnnx(absl::string_view input) {
  const std::string path = ScratchPath("model.onnx");
  WriteFile(path, input);
  OnnxOptions options;
  if (absl::StrContains(input, kOpenBatch)) options.batch = 4;
  return ImportOnnx(path, options).status();
}

absl::Status FuzzPlan(absl::string_view input) {
  proto::Plan message;
  ASSIGN_OR_RETURN(const Plan plan, Parse(input, message)
                                        ? PlanAccess::Parse(PlanAccess::Serialize(message))
                                        : PlanAccess::Parse(input));
  for (const std::string& text :
       {plan.Summary(), plan.Explain(), plan.ExplainJson(), plan.ExplainHtml()}) {
    PIPESHARD_CHECK(!text.empty());
  }
  return absl::OkStatus();
}

absl::Status FuzzManifest(absl::string_view input) {
  const std::string& checkpoint = ScratchCheckpoint();
  if (proto::Manifest message; Parse(input, message)) {
    PIPESHARD_CHECK(WriteManifest(checkpoint, message).ok());
  } else {
    WriteFile(checkpoint + "/" + kManifestFile, input);
  }
  return ExtractWeights(checkpoint, ScratchPath("weights")).status();
}

}  // namespace pipeshard::fuzz
