// Reads the first values of a plan's state from the model's files, a piece at a time.
#pragma once

#include <map>
#include <string>

#include "pipeshard/base/file.h"
#include "pipeshard/base/tensor.h"
#include "pipeshard/mesh/layout.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

// The type in which the model stores a tensor.
TensorType StoredType(const proto::State& state);

// Refuses a path for external data that leads out of the model's folder. Links inside the folder
// are followed, since Hugging Face's cache is made of them.
absl::Status CheckDataFileName(const std::string& name);

class StateReader {
 public:
  explicit StateReader(std::string model_path) : model_path_(std::move(model_path)) {}

  // The path of the file that holds a tensor with a file range.
  std::string PathOf(const proto::State& state) const;

  // Whether all of the tensor's bytes are there.
  absl::Status Check(const proto::State& state);

  // Some elements of a tensor that has a source, flat and in the source's own type.
  absl::StatusOr<Tensor> Read(const proto::State& state, Interval elements);

  // Of about a thousand elements from four places, which any training changes. Never 0.
  absl::StatusOr<uint64_t> SampleFingerprint(const proto::State& state);

 private:
  absl::StatusOr<const InputFile*> Open(const proto::State& state);

  std::string model_path_;
  std::map<std::string, InputFile> files_;
};

}  // namespace pipeshard
