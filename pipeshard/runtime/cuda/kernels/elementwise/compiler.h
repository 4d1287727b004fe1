// Compiles CUDA source with NVRTC.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace pipeshard::cuda {

class SourceCompiler {
 public:
  // It makes machine code for that architecture, such as 90. For one that NVRTC does not know, it
  // makes the PTX of the latest before it, which the driver compiles.
  static absl::StatusOr<SourceCompiler> For(int architecture);

  // All but the source that the result depends on: NVRTC's version and the options.
  const std::string& identity() const { return identity_; }

  // What cudaLibraryLoadData takes. Thread-safe.
  absl::StatusOr<std::string> Compile(const std::string& source) const;

 private:
  SourceCompiler() = default;

  bool makes_ptx_ = false;
  std::vector<std::string> options_;
  std::string identity_;
};

}  // namespace pipeshard::cuda
