#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "pipeshard/compiler/graph.h"

namespace pipeshard {

struct OnnxOptions {
  // Binds the first dimension of every input. It may be left out if the file fixes it.
  std::optional<int64_t> batch = {};
  // Binds other dynamic dimensions, such as the sequence length, by name.
  std::map<std::string, int64_t> dims = {};
  // The shapes of the data, by input name. They bind the dimensions that are still open, but for
  // the first, which counts the data's rows. A shape without a name is for a model that has one
  // input besides "labels".
  std::map<std::string, Shape> data_shapes = {};
};

// Reads the graph. The weights stay in their files until a job is launched. A job takes batches
// of any shape that the file's dynamic dimensions allow.
absl::StatusOr<Graph> ImportOnnx(const std::string& path, const OnnxOptions& options = {});

}  // namespace pipeshard
