// One rank as a process: rank ADDRESS RANK SIZE TRANSPORT TIMEOUT ROLE. It prints how it ended.
#include <iostream>
#include <string>
#include <vector>

#include "pipeshard/base/status.h"
#include "pipeshard/runtime/collectives.h"

namespace {

using pipeshard::collectives::Communicator;
using pipeshard::collectives::ProcessOptions;

absl::Status Sum(Communicator& communicator) {
  std::vector<float> values(100'000, 1);
  RETURN_IF_ERROR(communicator.AllReduce(values, values).Synchronize());
  if (values == std::vector<float>(values.size(), static_cast<float>(communicator.size()))) {
    return absl::OkStatus();
  }
  return absl::InternalError("the sum is wrong");
}

// The role "once" ends by itself, and "for-ever" only with an error.
absl::Status Run(const ProcessOptions& options, const std::string& role) {
  ASSIGN_OR_RETURN(Communicator world, Communicator::Connect(options));
  RETURN_IF_ERROR(Sum(world));
  if (role == "once") {
    ASSIGN_OR_RETURN(Communicator half, world.Split(world.rank() % 2));
    return Sum(half);
  }
  std::cout << "running" << std::endl;
  while (true) RETURN_IF_ERROR(Sum(world));
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const ProcessOptions options = {
      .address = words.at(0),
      .rank = std::stoi(words.at(1)),
      .size = std::stoi(words.at(2)),
      .token = "secret",
      .transport = static_cast<pipeshard::TransportKind>(std::stoi(words.at(3))),
      .timeout_seconds = std::stod(words.at(4))};
  std::cout << Run(options, words.at(5)) << "\n";
}
