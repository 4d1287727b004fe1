#include <atomic>
#include <cstdio>
#include <utility>

#include "tests/runtime/cuda/standin/state.h"
#include "tests/runtime/cuda/standin/violations.h"

namespace pipeshard::standin {
namespace {

constexpr cudaError_t kViolated = cudaErrorAssert;

// Callers keep its text, so it is never deleted.
std::atomic<const std::string*> first_violation = nullptr;
thread_local cudaError_t last_error = cudaSuccess;

struct Words {
  const char* name;
  const char* text;
};

Words WordsFor(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return {"cudaSuccess", "no error"};
    case cudaErrorInvalidValue:
      return {"cudaErrorInvalidValue", "invalid argument"};
    case cudaErrorMemoryAllocation:
      return {"cudaErrorMemoryAllocation", "out of memory"};
    case cudaErrorInvalidConfiguration:
      return {"cudaErrorInvalidConfiguration", "invalid configuration argument"};
    case cudaErrorInvalidPitchValue:
      return {"cudaErrorInvalidPitchValue", "invalid pitch argument"};
    case cudaErrorNoDevice:
      return {"cudaErrorNoDevice", "no CUDA-capable device is detected"};
    case cudaErrorInvalidDevice:
      return {"cudaErrorInvalidDevice", "invalid device ordinal"};
    case cudaErrorInvalidResourceHandle:
      return {"cudaErrorInvalidResourceHandle", "invalid resource handle"};
    case cudaErrorNotReady:
      return {"cudaErrorNotReady", "device not ready"};
    case kViolated: {
      const std::string* const text = first_violation;
      return {"cudaErrorAssert", text != nullptr ? text->c_str() : "a rule was broken"};
    }
    default:
      return {"unrecognized error code", "unrecognized error code"};
  }
}

}  // namespace

void Violation(std::string description) {
  auto text = std::make_unique<const std::string>(std::move(description));
  const std::string* none = nullptr;
  if (first_violation.compare_exchange_strong(none, text.get())) {
    std::fprintf(stderr, "CUDA stand-in: %s\n", text.release()->c_str());
  }
}

std::string TakeViolation() {
  last_error = cudaSuccess;
  const std::string* const text = first_violation.exchange(nullptr);
  return text == nullptr ? "" : *text;
}

cudaError_t Fail(cudaError_t error) { return last_error = error; }

cudaError_t Refuse(std::string description) {
  Violation(std::move(description));
  return Fail(kViolated);
}

cudaError_t StickyError() { return first_violation == nullptr ? cudaSuccess : Fail(kViolated); }

}  // namespace pipeshard::standin

namespace standin = pipeshard::standin;

const char* cudaGetErrorName(cudaError_t error) { return standin::WordsFor(error).name; }
const char* cudaGetErrorString(cudaError_t error) { return standin::WordsFor(error).text; }

cudaError_t cudaPeekAtLastError() {
  if (const cudaError_t error = standin::StickyError()) return error;
  return standin::last_error;
}

cudaError_t cudaGetLastError() {
  const cudaError_t error = cudaPeekAtLastError();
  standin::last_error = cudaSuccess;
  return error;
}
