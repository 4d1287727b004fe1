#pragma once

#include <string>
#include <vector>

#include "tests/support/status_matchers.h"

namespace pipeshard {

// Whether the result is an error with that code, whose message contains every one of `parts`.
template <typename Result>
::testing::AssertionResult Fails(const Result& result, absl::StatusCode code,
                                 const std::vector<std::string>& parts) {
  const absl::Status status = StatusOf(result);
  if (status.code() != code) return ::testing::AssertionFailure() << "got " << status;
  for (const std::string& part : parts) {
    if (status.message().find(part) == std::string::npos) {
      return ::testing::AssertionFailure() << "no '" << part << "' in " << status;
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace pipeshard
