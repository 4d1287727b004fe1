#include "pipeshard/cli/train/metrics.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <utility>

#include "pipeshard/base/status.h"
#include "pipeshard/cli/common/console.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard::cli {
namespace {

// Leaves no part of the line in a file if the rest does not fit.
absl::Status AppendWhole(const Descriptor& file, absl::string_view line, const std::string& path) {
  const off_t end = lseek(file.get(), 0, SEEK_END);  // Negative for a pipe.
  for (absl::string_view rest = line; !rest.empty();) {
    const ssize_t count = write(file.get(), rest.data(), rest.size());
    if (count < 0) {
      std::string message = ErrnoMessage("cannot write " + path);
      if (rest.size() < line.size() && ftruncate(file.get(), end) != 0) {
        message += ", and its last line is incomplete";
      }
      return absl::DataLossError(message);
    }
    rest.remove_prefix(count);
  }
  return absl::OkStatus();
}

// The bytes of the whole lines, from the first on, that are of steps up to `last_step`.
off_t BytesUpToStep(const std::string& path, int64_t last_step) {
  std::ifstream file(path);
  off_t bytes = 0;
  for (std::string text; std::getline(file, text) && !file.eof(); bytes += std::ssize(text) + 1) {
    const auto line = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (!line.contains("step") || !line["step"].is_number() || line["step"] > last_step) break;
  }
  return bytes;
}

std::optional<int> FindStandardStream(const std::string& path) {
  for (int stream : {STDOUT_FILENO, STDERR_FILENO}) {
    struct stat named = {};
    struct stat shared = {};
    if (stat(path.c_str(), &named) == 0 && fstat(stream, &shared) == 0 &&
        named.st_dev == shared.st_dev && named.st_ino == shared.st_ino) {
      return stream;
    }
  }
  return std::nullopt;
}

// A standard stream is shared rather than opened again, or its writers would overwrite each other.
Descriptor OpenForLines(const std::string& path, int64_t kept_steps) {
  if (const std::optional<int> stream = FindStandardStream(path)) {
    return Descriptor(fcntl(*stream, F_DUPFD_CLOEXEC, 0));
  }
  std::error_code error;
  if (std::filesystem::is_regular_file(path, error) &&
      truncate(path.c_str(), kept_steps > 0 ? BytesUpToStep(path, kept_steps) : 0) != 0) {
    return Descriptor();
  }
  return Descriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
}

}  // namespace

absl::Status MetricsFile::CheckWritable(const std::string& path) {
  std::error_code error;
  if (!std::filesystem::exists(path, error) || std::filesystem::is_directory(path, error)) {
    return AtomicFile::Create(path, 1).status();
  }
  if (access(path.c_str(), W_OK) == 0) return absl::OkStatus();
  return InvalidArgument(ErrnoMessage("cannot write " + path));
}

bool MetricsFile::WouldBeEmptied(const std::string& path, int64_t kept_steps) {
  std::error_code error;
  return !FindStandardStream(path) && std::filesystem::is_regular_file(path, error) &&
         (kept_steps == 0 || BytesUpToStep(path, kept_steps) == 0);
}

absl::StatusOr<MetricsFile> MetricsFile::Open(const std::string& path, const proto::Plan& plan,
                                              int64_t kept_steps) {
  Descriptor file = OpenForLines(path, kept_steps);
  if (!file.valid()) return InvalidArgument(ErrnoMessage("cannot write " + path));
  return MetricsFile(path, std::move(file), plan);
}

MetricsFile::MetricsFile(std::string path, Descriptor descriptor, const proto::Plan& plan)
    : path_(std::move(path)), descriptor_(std::move(descriptor)), rows_(plan.batch()) {
  for (const proto::Input& input : plan.inputs()) {
    if (input.name() == kLabelsInput && input.type() == proto::INT64 && input.shape_size() == 2) {
      tokens_ = NumElements(input.shape());
    }
  }
}

void MetricsFile::GoBackTo(int64_t step) {
  std::error_code error;
  if (!FindStandardStream(path_) && std::filesystem::is_regular_file(path_, error) &&
      ftruncate(descriptor_.get(), BytesUpToStep(path_, step)) == 0) {
    last_step_ = step;
  }
}

void MetricsFile::Append(const StepResult& result, std::optional<double> eval_loss) {
  if (result.step <= last_step_) return;
  last_step_ = result.step;
  // The library writes a number that is not finite as null.
  nlohmann::ordered_json line = {{"step", result.step},
                                 {"loss", result.loss},
                                 {"grad_norm", result.grad_norm},
                                 {"step_seconds", result.seconds},
                                 {"lr", result.lr},
                                 {"rows_per_second", static_cast<double>(rows_) / result.seconds}};
  if (tokens_ > 0) line["tokens_per_second"] = static_cast<double>(tokens_) / result.seconds;
  if (eval_loss) line["eval_loss"] = *eval_loss;
  if (!result.expert_load.empty()) line["expert_load"] = result.expert_load;
  if (result.skipped) line["skipped"] = true;
  const absl::Status status = AppendWhole(descriptor_, line.dump() + "\n", path_);
  if (!status.ok() && !std::exchange(has_warned_, true)) {
    PrintWarning(absl::StrCat(status.message(), "; training goes on, but metrics are lost"));
  }
}

}  // namespace pipeshard::cli
