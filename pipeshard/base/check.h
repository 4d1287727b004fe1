// An assertion, for our own mistakes only. Bad input gets a Status.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace pipeshard {

[[noreturn]] inline void CheckFailed(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "%s:%d: internal error: expected %s\n", file, line, condition);
  std::abort();
}

}  // namespace pipeshard

#define PIPESHARD_CHECK(condition) \
  ((condition) ? static_cast<void>(0) : ::pipeshard::CheckFailed(#condition, __FILE__, __LINE__))
