// Safetensors files all at once. The product only streams them.
#pragma once

#include "pipeshard/base/safetensors.h"
#include "pipeshard/base/status.h"

namespace pipeshard {

inline absl::StatusOr<NamedTensors> ReadSafetensors(const std::string& path) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  ASSIGN_OR_RETURN(const StoredTensors header, ReadSafetensorsHeader(file));
  NamedTensors tensors;
  for (const auto& [name, stored] : header) {
    tensors[name] = Tensor(stored.type);
    RETURN_IF_ERROR(file.Read(stored.offset, tensors[name].bytes()));
  }
  return tensors;
}

inline absl::Status WriteSafetensors(const std::string& path, const NamedTensors& tensors) {
  std::map<std::string, TensorType> types;
  for (const auto& [name, tensor] : tensors) types[name] = tensor.type();
  ASSIGN_OR_RETURN(SafetensorsWriter writer, SafetensorsWriter::Create(path, types));
  for (const auto& [name, tensor] : tensors) RETURN_IF_ERROR(writer.Write(name, 0, tensor));
  return writer.Commit();
}

}  // namespace pipeshard
