// What the fuzz targets share. A target aborts, crashes or hangs on a fault.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace pipeshard::fuzz {

// How many inputs Judge has seen accepted.
inline int64_t accepted_inputs = 0;
// How many have been run on a device.
inline int64_t executed_inputs = 0;

inline absl::string_view TextOf(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

// In a folder of this process, which only a normal exit removes.
std::string ScratchPath(absl::string_view name);
void WriteFile(const std::string& path, absl::string_view contents);
std::string ReadFile(const std::string& path);

// Aborts unless the input was accepted, or refused as bad input with a message. Returns 0, as a
// target must.
int Judge(const absl::Status& status);

// Reads the contents, as a file of that name, into batches of two rows of four tokens.
absl::Status ReadAsData(absl::string_view name, absl::string_view contents);

}  // namespace pipeshard::fuzz
