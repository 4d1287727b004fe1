#include "tests/fuzz/support.h"

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "pipeshard/base/check.h"
#include "pipeshard/base/status.h"
#include "pipeshard/launcher/data/dataset.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard::fuzz {
namespace {

struct Folder {
  Folder() { PIPESHARD_CHECK(mkdtemp(path.data()) != nullptr); }
  ~Folder() { std::filesystem::remove_all(path); }

  std::string path = std::filesystem::temp_directory_path() / "pipeshard-fuzz-XXXXXX";
};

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

}  // namespace

std::string ScratchPath(absl::string_view name) {
  static const Folder folder;
  return absl::StrCat(folder.path, "/", name);
}

void WriteFile(const std::string& path, absl::string_view contents) {
  std::filesystem::remove(path);  // Some file systems flush a file that is emptied and rewritten.
  std::ofstream file(path, std::ios::binary);
  PIPESHARD_CHECK(file.write(contents.data(), std::ssize(contents)).flush().good());
}

std::string ReadFile(const std::string& path) {
  const InputFile file = InputFile::Open(path).value();
  return file.Read(0, file.size()).value();
}

int Judge(const absl::Status& status) {
  if (status.ok()) ++accepted_inputs;
  if (status.ok() || (absl::IsInvalidArgument(status) && !status.message().empty())) return 0;
  std::fprintf(stderr, "not refused as bad input: %s\n", status.ToString().c_str());
  std::abort();
}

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

}  // namespace pipeshard::fuzz
