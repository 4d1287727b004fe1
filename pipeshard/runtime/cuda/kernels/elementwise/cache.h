// Keeps compiled programs: in memory for all of a process's devices, and on disk for later jobs.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace pipeshard::cuda {

// $XDG_CACHE_HOME/pipeshard, or else ~/.cache/pipeshard. Empty if there is no home.
std::string CacheFolder();

// What `make` gave for that key, now or in an earlier call with the same folder. A file that is
// damaged, or cannot be written, only costs the time of `make`.
absl::StatusOr<std::string> CachedOnDisk(const std::string& folder, const std::string& key,
                                         absl::FunctionRef<absl::StatusOr<std::string>()> make);

// The kernel `name` of the source, loaded on the current device. It lasts as long as the process.
// Thread-safe.
absl::StatusOr<cudaKernel_t> LoadKernel(const std::string& source, const char* name,
                                        int architecture);

}  // namespace pipeshard::cuda
