// The safetensors format: a header's length, a JSON header, and the tensors' bytes.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "pipeshard/base/file.h"
#include "pipeshard/base/tensor.h"

namespace pipeshard {

struct StoredTensor {
  TensorType type;
  int64_t offset = 0;  // From the start of the file.
};

using StoredTensors = std::map<std::string, StoredTensor>;

// Reads and checks the header. It may be at most 100 MB, as in the format's own library.
absl::StatusOr<StoredTensors> ReadSafetensorsHeader(const InputFile& file);

// Writes a file piece by piece, so that no tensor has to be in memory whole.
class SafetensorsWriter {
 public:
  static absl::StatusOr<SafetensorsWriter> Create(const std::string& path,
                                                  const std::map<std::string, TensorType>& types);

  // Stores `piece`, converted to the declared type, from the named tensor's `first_element` on.
  absl::Status Write(const std::string& name, int64_t first_element, const Tensor& piece);
  absl::Status Commit() { return file_->Commit(); }

 private:
  StoredTensors tensors_;
  std::unique_ptr<AtomicFile> file_;
};

}  // namespace pipeshard
