#include "pipeshard/cli/common/weight_notes.h"

#include <map>
#include <vector>

#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/cli/common/console.h"
#include "pipeshard/launcher/data/inputs.h"
#include "pipeshard/launcher/tensors/model_state.h"
#include "pipeshard/plan/explain/words.h"

namespace pipeshard::cli {
namespace {

// "2 weights (1.2K values): a, layers.*.b". Empty if there is none of the kind.
std::string ListWeights(const proto::Plan& plan, proto::State::Kind kind) {
  constexpr size_t kShown = 16;
  std::map<std::string, std::vector<std::string>> alike;
  int64_t count = 0;
  int64_t values = 0;
  for (const proto::State& state : plan.state()) {
    if (state.kind() != kind) continue;
    ++count;
    values += NumElements(state.shape());
    alike[explain::WithoutNumbers(state.name())].push_back(state.name());
  }
  if (count == 0) return "";
  std::vector<std::string> names;
  names.reserve(alike.size());
  for (const auto& [pattern, each] : alike) {
    names.push_back(each.size() == 1 ? each[0] : absl::StrCat(pattern, " (", each.size(), ")"));
  }
  return absl::StrCat(Plural(count, "weight"), " of ", FormatCount(values),
                      values == 1 ? " value: " : " values: ", JoinSome(names, kShown, ", "));
}

}  // namespace

std::string DescribeTrainedWeights(const proto::Plan& plan) {
  const std::string trained =
      absl::StrCat("Trains ", ListWeights(plan, proto::State::TRAINED_WEIGHT), "\n");
  const std::string left = ListWeights(plan, proto::State::FIXED_WEIGHT);
  if (!left.empty())
    return absl::StrCat(trained, "Leaves, as frozen or without a gradient, ", left, "\n");
  return absl::StrCat(
      trained, "Leaves no weight as it is",
      plan.model_path().empty()
          ? ""
          : "; ONNX loses requires_grad and no_grad, so use --freeze or --train-only",
      "\n");
}

absl::Status WarnOfMissingWeights(const proto::Plan& plan, const std::string& path) {
  if (path.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  ASSIGN_OR_RETURN(const StoredTensors header, ReadSafetensorsHeader(file));
  TensorTypes missing = SavedTypes(plan);
  for (const auto& [name, stored] : header) missing.erase(name);
  if (!missing.empty()) {
    PrintWarning(
        absl::StrCat(path, " lacks ", DescribeTensors(missing), "; those keep the model's values"));
  }
  return absl::OkStatus();
}

}  // namespace pipeshard::cli
