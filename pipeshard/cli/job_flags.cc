#include "pipeshard/cli/job_flags.h"

#include <algorithm>

#include "pipeshard/base/status.h"
#include "pipeshard/cli/flags.h"

namespace pipeshard::cli {

absl::StatusOr<JobFlags> ParseJobFlags(std::vector<std::string> words) {
  JobFlags flags;
  CLI::App command;
  AddCompileFlags(command, flags.compile);
  AddRunFlags(command, flags.run);
  AddWorkerFlags(command, flags.workers, flags.run.launch.credentials);
  for (CLI::Option* option : command.get_options()) option->required(false);
  std::ranges::reverse(words);  // CLI11 takes them from the back.
  try {
    command.parse(words);
  } catch (const CLI::ParseError& error) {
    return InvalidArgument(error.what());
  }
  return flags;
}

}  // namespace pipeshard::cli
