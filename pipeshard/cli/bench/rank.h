// One rank's part of `pipeshard bench`, written against the public API as a user's would be.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "pipeshard/cli/bench/flags.h"

namespace pipeshard {
namespace collectives {
class Communicator;
}

namespace cli {

// How many parts, of the size that --bytes gives, a rank's buffers hold.
struct BenchParts {
  int input = 0;
  int output = 0;  // 0 too where the operation is in place.
};

BenchParts PartsOf(const BenchFlags& flags, int rank);

// The timed calls for one size.
int Repetitions(const BenchFlags& flags, int64_t bytes);

// The median seconds of a call. Results are checked before and after the timed calls.
absl::StatusOr<double> TimeOnRank(const BenchFlags& flags, int64_t bytes,
                                  collectives::Communicator& communicator);

}  // namespace cli
}  // namespace pipeshard
