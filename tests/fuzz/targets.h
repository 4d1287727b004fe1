// What is fuzzed. A target returns OK, or refuses its input as kInvalidArgument with a message. Any
// other status is a finding, as is a crash, a sanitizer's report or a hang.
#pragma once

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace pipeshard::fuzz {

// As data and as weights. An input that starts with its header is given the length up to its first
// zero byte, so that the header may grow and shrink.
absl::Status FuzzSafetensors(absl::string_view input);
absl::Status FuzzNpy(absl::string_view input);
absl::Status FuzzText(absl::string_view input);
// A cluster that is accepted must also survive printing, since a plan stores it that way.
absl::Status FuzzCluster(absl::string_view input);
absl::Status FuzzOnnx(absl::string_view input);
// These two take a whole file or, to get past its checksum, the message inside one. A plan that is
// accepted is explained in every form. A manifest replaces that of a real checkpoint, whose weights
// are then extracted.
absl::Status FuzzPlan(absl::string_view input);
absl::Status FuzzManifest(absl::string_view input);
// A plan's message. One that passes the verifier is loaded as a worker loads it, and if it has one
// host, each of its programs runs.
absl::Status FuzzJob(absl::string_view input);
// One kernel's message. One that passes the check runs with each operand, and its scratch, against
// a page that may not be touched: first at their ends, and then at their beginnings.
absl::Status FuzzKernel(absl::string_view input);

}  // namespace pipeshard::fuzz
