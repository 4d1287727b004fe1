// What the stand-ins for NVIDIA's other libraries, and the emulated kernels, need from the stand-in
// for the CUDA runtime. Its device memory is host memory.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

namespace pipeshard::standin {

struct Access {
  const void* data = nullptr;
  size_t bytes = 0;
  bool writes = false;
};

// Runs `run` later, in the stream's order and never inside this call. It is a violation if the
// stream's device is not current, if an access lies outside that device's memory, or if no event
// orders it after an access on another stream that it conflicts with.
cudaError_t Enqueue(cudaStream_t stream, std::string name, std::vector<Access> accesses,
                    std::function<void()> run);

// Notes a broken rule of a library. Later calls on streams and events fail, and cudaGetErrorString
// then gives this text. Any thread may call it.
void Violation(std::string description);

// That of the current device: 90, or $PIPESHARD_STANDIN_ARCHITECTURE.
int Architecture();

}  // namespace pipeshard::standin
