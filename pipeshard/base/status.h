// Helpers for absl::Status. kInvalidArgument means "the user's input is wrong"; every other code
// means that something failed while running.
#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define PIPESHARD_RETURN_IF_ERROR(expression)       \
  do {                                              \
    ::absl::Status pipeshard_status = (expression); \
    if (!pipeshard_status.ok()) {                   \
      return pipeshard_status;                      \
    }                                               \
  } while (false)

#define PIPESHARD_JOIN_TOKENS(a, b) a##b
#define PIPESHARD_JOIN(a, b) PIPESHARD_JOIN_TOKENS(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define PIPESHARD_ASSIGN_THROUGH(result, target, ...) \
  auto result = (__VA_ARGS__);                        \
  if (!result.ok()) {                                 \
    return std::move(result).status();                \
  }                                                   \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define PIPESHARD_ASSIGN_OR_RETURN(target, ...) \
  PIPESHARD_ASSIGN_THROUGH(PIPESHARD_JOIN(pipeshard_result_, __LINE__), target, __VA_ARGS__)

// The short names yield to a program's own macros.
#ifndef RETURN_IF_ERROR
#define RETURN_IF_ERROR PIPESHARD_RETURN_IF_ERROR
#endif
#ifndef ASSIGN_OR_RETURN
#define ASSIGN_OR_RETURN PIPESHARD_ASSIGN_OR_RETURN
#endif

namespace pipeshard {

template <typename... Parts>
absl::Status InvalidArgument(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Puts "place: " before an error's message and keeps its code.
inline absl::Status At(absl::string_view place, const absl::Status& status) {
  return status.ok() ? status
                     : absl::Status(status.code(), absl::StrCat(place, ": ", status.message()));
}

template <typename T>
absl::StatusOr<T> At(absl::string_view place, absl::StatusOr<T> result) {
  if (!result.ok()) return At(place, result.status());
  return result;
}

}  // namespace pipeshard
