#include "tests/fuzz/support.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  namespace fuzz = pipeshard::fuzz;
  return fuzz::Judge(fuzz::ReadAsData("tokens.npy", fuzz::TextOf(data, size)));
}
