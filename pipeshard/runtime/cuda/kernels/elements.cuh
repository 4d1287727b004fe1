// Loads and stores of Floats, one element or kWide at a time. block_reduce.cuh combines values.
#pragma once

#include <cuda_bf16.h>

#include "pipeshard/runtime/cuda/kernels/floats.h"
#include "pipeshard/runtime/cuda/kernels/launch.cuh"

namespace pipeshard::cuda {

template <int kCount>
struct Pack {
  static constexpr int size = kCount;

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
  __device__ void operator+=(const Pack& other) {
    for (int i = 0; i < kCount; ++i) values[i] += other[i];
  }

  float values[kCount];
};

// The place of a pack. That of a wide one is a multiple of kWide, in operands that AreAligned.
template <int kCount>
struct PackAt {
  int64_t index;
};

// Two neighbouring bfloat16 elements.
__device__ inline uint32_t PairOf(float first, float second) {
  const __nv_bfloat162_raw rounded = __floats2bfloat162_rn(first, second);
  return uint32_t{rounded.x} | uint32_t{rounded.y} << 16;
}
__device__ inline float FirstOf(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ inline float SecondOf(uint32_t pair) { return __uint_as_float(pair & 0xffff0000); }

__device__ inline float Load(Floats from, int64_t index) {
  if (!from.is_bfloat16) return static_cast<const float*>(from.data)[index];
  return __uint_as_float(uint32_t{static_cast<const uint16_t*>(from.data)[index]} << 16);
}

__device__ inline void Store(Floats to, int64_t index, float value) {
  if (to.is_bfloat16) {
    static_cast<__nv_bfloat16*>(to.data)[index] = __float2bfloat16_rn(value);
  } else {
    static_cast<float*>(to.data)[index] = value;
  }
}

__device__ inline Pack<1> Load(Floats from, PackAt<1> at) { return {{Load(from, at.index)}}; }

__device__ inline void Store(Floats to, PackAt<1> at, Pack<1> pack) {
  Store(to, at.index, pack[0]);
}

__device__ inline Pack<kWide> Load(Floats from, PackAt<kWide> at) {
  if (from.is_bfloat16) {
    const uint4 pairs =
        *reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(from.data) + at.index);
    return {{FirstOf(pairs.x), SecondOf(pairs.x), FirstOf(pairs.y), SecondOf(pairs.y),
             FirstOf(pairs.z), SecondOf(pairs.z), FirstOf(pairs.w), SecondOf(pairs.w)}};
  }
  const auto* halves = reinterpret_cast<const float4*>(static_cast<float*>(from.data) + at.index);
  const float4 low = halves[0];
  const float4 high = halves[1];
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

__device__ inline void Store(Floats to, PackAt<kWide> at, const Pack<kWide>& pack) {
  if (to.is_bfloat16) {
    const auto pair = [&](int i) { return PairOf(pack[i], pack[i + 1]); };
    *reinterpret_cast<uint4*>(static_cast<uint16_t*>(to.data) + at.index) =
        make_uint4(pair(0), pair(2), pair(4), pair(6));
    return;
  }
  auto* halves = reinterpret_cast<float4*>(static_cast<float*>(to.data) + at.index);
  halves[0] = make_float4(pack[0], pack[1], pack[2], pack[3]);
  halves[1] = make_float4(pack[4], pack[5], pack[6], pack[7]);
}

// Shares the elements from `begin` up to `end` among a block's threads along x, and calls
// `visit(PackAt<...>)` for this thread's. If the operands are aligned, only the ends of the range
// are visited singly, so rows of an odd length still get wide accesses.
template <typename Visit>
__device__ __forceinline__ void ForEachPack(int64_t begin, int64_t end, bool are_aligned,
                                            const Visit& visit) {
  const int64_t boundary = (begin + kWide - 1) & -kWide;
  const int64_t wide_begin = are_aligned && boundary < end ? boundary : end;
  const int64_t wide_end = wide_begin + ((end - wide_begin) & -kWide);
  for (int64_t i = wide_begin + threadIdx.x * kWide; i < wide_end; i += blockDim.x * kWide) {
    visit(PackAt<kWide>{i});
  }
  const int64_t gap = wide_end - wide_begin;
  for (int64_t i = begin + threadIdx.x; i < end - gap; i += blockDim.x) {
    visit(PackAt<1>{i < wide_begin ? i : i + gap});
  }
}

}  // namespace pipeshard::cuda
