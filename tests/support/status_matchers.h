// Assertions on absl::Status and absl::StatusOr.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "pipeshard/base/status.h"

namespace pipeshard {

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Whether the result is an error of bad input whose message contains `part`.
template <typename Result>
::testing::AssertionResult IsRefused(const Result& result, const std::string& part) {
  const absl::Status status = StatusOf(result);
  if (absl::IsInvalidArgument(status) && status.message().find(part) != std::string::npos) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "expected a refusal with '" << part << "': " << status;
}

}  // namespace pipeshard

#define ASSERT_OK(...) ASSERT_EQ(::pipeshard::StatusOf(__VA_ARGS__), ::absl::OkStatus())
#define EXPECT_OK(...) EXPECT_EQ(::pipeshard::StatusOf(__VA_ARGS__), ::absl::OkStatus())

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define PIPESHARD_ASSERT_THROUGH(result, target, ...) \
  auto result = (__VA_ARGS__);                        \
  ASSERT_OK(result);                                  \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define ASSERT_OK_AND_ASSIGN(target, ...) \
  PIPESHARD_ASSERT_THROUGH(PIPESHARD_JOIN(pipeshard_result_, __LINE__), target, __VA_ARGS__)
