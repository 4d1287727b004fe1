#pragma once

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace pipeshard {

// An error with one more line at the end of its message. It keeps its code.
template <typename... Parts>
absl::Status WithLine(const absl::Status& error, const Parts&... parts) {
  return {error.code(), absl::StrCat(error.message(), "\n", parts...)};
}

}  // namespace pipeshard
