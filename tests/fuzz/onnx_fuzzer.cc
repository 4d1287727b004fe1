#include "pipeshard/compiler/onnx.h"
#include "tests/fuzz/support.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  namespace fuzz = pipeshard::fuzz;
  const std::string path = fuzz::ScratchPath("model.onnx");
  fuzz::WriteFile(path, fuzz::TextOf(data, size));
  return fuzz::Judge(pipeshard::ImportOnnx(path, {.batch = 8}).status());
}
