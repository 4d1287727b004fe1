// Reads the input both as data and as weights.
#include "pipeshard/base/safetensors.h"
#include "tests/fuzz/support.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  namespace fuzz = pipeshard::fuzz;
  absl::Status status = fuzz::ReadAsData("data.safetensors", fuzz::TextOf(data, size));
  status.Update(pipeshard::ReadSafetensors(fuzz::ScratchPath("data.safetensors")).status());
  return fuzz::Judge(status);
}
