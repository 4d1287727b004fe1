// What nvcc gives every kernel, for the host's compiler.
#pragma once

#include <cuda_runtime.h>
#include <math.h>

#include <bit>
#include <cstring>

#include "tests/runtime/cuda/emulation/grid.h"

// A host thread runs one block at a time.
#undef __shared__
#define __shared__ static thread_local
#undef __grid_constant__
#define __grid_constant__
#undef __launch_bounds__
#define __launch_bounds__(...)

namespace pipeshard::standin {

// For a result that CUDA leaves undefined: NaN, or -1.
template <typename T>
T Undefined() {
  T value;
  std::memset(&value, 0xff, sizeof(T));
  return value;
}

inline int Lane() { return static_cast<int>(ThreadNumber() % kLanes); }

// The value of the lane `source`.
template <typename T>
T Shuffle(unsigned mask, T value, int source) {
  struct Part {
    T given;
    int source;
    T taken;
  } mine = {value, source, value};
  MeetInWarp(mask, &mine, [](void* const* parts, unsigned count) {
    for (unsigned lane = 0; lane < count; ++lane) {
      if (parts[lane] == nullptr) continue;
      Part& part = *static_cast<Part*>(parts[lane]);
      const auto* other = static_cast<const Part*>(parts[part.source]);
      part.taken = other == nullptr ? Undefined<T>() : other->given;
    }
  });
  return mine.taken;
}

inline float ReciprocalRoot(float x) { return static_cast<float>(1 / sqrt(double{x})); }

}  // namespace pipeshard::standin

inline void __syncthreads(int line = __builtin_LINE()) { pipeshard::standin::MeetInBlock(line); }
inline void __syncwarp(unsigned mask = ~0U) { pipeshard::standin::MeetInWarp(mask); }

template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  const int first = pipeshard::standin::Lane() & -width;
  return pipeshard::standin::Shuffle(mask, value, first + (source & (width - 1)));
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
  const int lane = pipeshard::standin::Lane();
  const bool is_in_reach = (lane ^ bits) < (lane & -width) + width;
  return pipeshard::standin::Shuffle(mask, value, is_in_reach ? lane ^ bits : lane);
}

inline int atomicCAS(int* address, int expected, int desired) {
  return __sync_val_compare_and_swap(address, expected, desired);
}

inline void cudaGraphSetConditional(cudaGraphConditionalHandle handle, unsigned value) {
  *reinterpret_cast<unsigned*>(handle) = value;
}

inline float __fmul_rn(float a, float b) { return a * b; }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }

template <typename T>
T min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
T max(T a, T b) {
  return a < b ? b : a;
}

// The C library may declare these names too.
#define rsqrtf ::pipeshard::standin::ReciprocalRoot
#define __expf expf
#define __logf logf
