// What a launcher and a worker must have in common.
#pragma once

#include <string>

namespace pipeshard {

// It rises when a call of proto/worker.proto changes its meaning.
inline constexpr int kProtocol = 3;

// The metadata that names a call's series.
inline constexpr const char* kSeriesKey = "pipeshard-series-bin";
// Describe lists the GPUs only for a call with this metadata, since listing them opens each.
inline constexpr const char* kListGpusKey = "pipeshard-list-gpus";

std::string ReleaseVersion();  // "0.1.0"

}  // namespace pipeshard
