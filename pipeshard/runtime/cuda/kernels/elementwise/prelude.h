// The CUDA source that every generated program follows. It includes nothing, so that NVRTC needs no
// file of the toolkit. Its arithmetic is that of base/ and of the CPU's step functions.
#pragma once

namespace pipeshard::cuda {

inline constexpr const char* kProgramPrelude = R"(
#define INLINE static __device__ __forceinline__
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

struct bf16 { u16 bits; };
template <int kFraction> struct Float8 {
  static constexpr u32 kBias = (1 << (6 - kFraction)) - 1;
  static constexpr float kLargest = kFraction == 2 ? 57344 : 448;
  static constexpr float kSmallestNormal = 1.0f / (1 << (kBias - 1));
  u8 bits;
};
typedef Float8<3> e4m3;
typedef Float8<2> e5m2;

template <class T> INLINE T Widen(T x) { return x; }
INLINE float Widen(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
template <int kFraction> INLINE float Widen(Float8<kFraction> x) {
  typedef Float8<kFraction> F;
  const u32 code = x.bits & 0x7f, one = 1 << kFraction;
  float size = __uint_as_float((code << (23 - kFraction)) + ((127 - F::kBias) << 23));
  if (code < one) size = (float)code * (F::kSmallestNormal / one);
  if (size > F::kLargest) {
    size = __uint_as_float(kFraction == 2 && code % one == 0 ? 0x7f800000 : 0x7fc00000);
  }
  return __uint_as_float(__float_as_uint(size) | (u32)(x.bits & 0x80) << 24);
}

template <class T> INLINE void Set(T& to, T x) { to = x; }
INLINE void Set(bf16& to, float x) {
#if __CUDA_ARCH__ >= 800
  u32 twice;
  asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(twice) : "f"(x));
  to.bits = twice;
#else
  const u32 wide = __float_as_uint(x);
  to.bits = (x != x ? wide | 0x400000 : wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
}
template <int kFraction> INLINE void Set(Float8<kFraction>& to, float x) {
#if __CUDA_ARCH__ >= 890
  u16 code;
  if (kFraction == 3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(code) : "f"(x));
  else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(code) : "f"(x));
#else
  typedef Float8<kFraction> F;
  const u32 dropped = 23 - kFraction;
  const float rounder = F::kSmallestNormal * (1 << dropped);
  const float size = fabsf(x) < F::kLargest ? fabsf(x) : F::kLargest;
  const u32 wide = __float_as_uint(size);
  const u32 rounded = wide + ((1 << (dropped - 1)) - 1) + (wide >> dropped & 1);
  u32 code = (rounded >> dropped) - ((127 - F::kBias) << kFraction);
  if (size < F::kSmallestNormal) code = __float_as_uint(size + rounder) - __float_as_uint(rounder);
  if (x != x) code = 0x7f;
#endif
  to.bits = (code & 0x7f) | (__float_as_uint(x) >> 24 & 0x80);
}

template <class T, int kLanes> struct alignas(sizeof(T) * kLanes < 16 ? sizeof(T) * kLanes : 16) Pack {
  T lane[kLanes];
};
template <int kLanes, class T> INLINE Pack<T, kLanes> Load(const T* from) {
  return *(const Pack<T, kLanes>*)from;
}
template <int kLanes, class T> INLINE Pack<T, kLanes> Load(const T* from, u64 stride) {
  Pack<T, kLanes> pack;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) pack.lane[i] = from[i * stride];
  return pack;
}
template <int kLanes, class T> INLINE void Store(const Pack<T, kLanes>& pack, T* to) {
  *(Pack<T, kLanes>*)to = pack;
}
template <int kLanes, class T> INLINE void Store(const Pack<T, kLanes>& pack, T* to, u64 stride) {
#pragma unroll
  for (int i = 0; i < kLanes; ++i) to[i * stride] = pack.lane[i];
}

// All threads of a block call it. A maximum is the same in any order.
INLINE void RaisePeak(u32 bits, float* peak) {
#if __CUDA_ARCH__ >= 800
  __shared__ u32 of_warps[32];
  bits = __reduce_max_sync(0xffffffff, bits);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = bits;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (u32 warp = 1; warp < blockDim.x / 32; ++warp) bits = max(bits, of_warps[warp]);
    atomicMax((u32*)peak, bits);
  }
  __syncthreads();
#else
  if (bits > __float_as_uint(*peak)) *peak = __uint_as_float(bits);
#endif
}

INLINE u32 Quotient(u32 x, u32 factor, u32 shift) { return (__umulhi(x, factor) + x) >> shift; }

INLINE float Neg(float x) { return -x; }
INLINE float Abs(float x) { return fabsf(x); }
INLINE float Peak(float x) { return __uint_as_float(__float_as_uint(x) & 0x7fffffff); }
INLINE float Add(float x, float y) { return x + y; }
INLINE float Sub(float x, float y) { return x - y; }
INLINE float Mul(float x, float y) { return x * y; }
INLINE float Div(float x, float y) { return x / y; }
INLINE i64 Neg(i64 x) { return 0 - (u64)x; }
INLINE i64 Abs(i64 x) { return x < 0 ? Neg(x) : x; }
INLINE i64 Add(i64 x, i64 y) { return (u64)x + (u64)y; }
INLINE i64 Sub(i64 x, i64 y) { return (u64)x - (u64)y; }
INLINE i64 Mul(i64 x, i64 y) { return (u64)x * (u64)y; }
INLINE i64 BitAnd(i64 x, i64 y) { return x & y; }
INLINE i64 Div(i64 x, i64 y) { return y == -1 ? Neg(x) : y == 0 ? 0 : x / y; }
INLINE float RoundToBFloat16(float x) { bf16 narrow; Set(narrow, x); return Widen(narrow); }
INLINE float RoundToFloat16(float x) {
  const float size = fabsf(x);
  const u32 wide = __float_as_uint(size);
  u32 rounded = (wide + 0xfff + (wide >> 13 & 1)) & ~0x1fffu;
  if (size < 0x1p-14f) rounded = __float_as_uint((size + 0.5f) - 0.5f);
  if (size >= 65520) rounded = 0x7f800000;
  return x != x ? x : __uint_as_float(rounded | (__float_as_uint(x) & 0x80000000));
}
INLINE float Sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
// Within 2^-16 of its size, which results of 16 bits or fewer cannot show.
INLINE float RoughSigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
INLINE float Pow(float x, float y) { return y == 2 ? x * x : y == 3 ? x * x * x : powf(x, y); }
template <class T> INLINE T Max(T x, T y) { return x > y || x != x ? x : y; }
template <class T> INLINE T Min(T x, T y) { return x < y || x != x ? x : y; }
template <class T> INLINE u8 Equal(T x, T y) { return x == y; }
template <class T> INLINE u8 Less(T x, T y) { return x < y; }
template <class T> INLINE u8 LessEqual(T x, T y) { return x <= y; }
template <class T> INLINE T Select(u8 condition, T x, T y) { return condition != 0 ? x : y; }

template <class T> INLINE u8 To_u8(T x) { return x != 0; }
template <class T> INLINE float To_float(T x) { return (float)x; }
template <class T> INLINE i64 To_i64(T x) { return x; }
INLINE i64 To_i64(float x) {
  const i64 highest = 0x7fffffffffffffff;
  return x != x ? 0 : x >= 0x1p63f ? highest : x <= -0x1p63f ? -highest - 1 : (i64)x;
}

INLINE u64 MixBits(u64 bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}
INLINE u64 RandomBits(u64 key, u64 index) {
  return MixBits(MixBits(key) + 0x9e3779b97f4a7c15 * (index + 1));
}
INLINE float RandomUniform(i64 key, i64 index) {
  return (float)(u32)(RandomBits(key, index) >> 40) * 0x1p-24f;
}
INLINE float RandomNormal(i64 key, i64 index) {
  const u64 bits = RandomBits(key, index);
  const float radius = ((float)(u32)(bits >> 40) + 1) * 0x1p-24f;
  const float turn = (float)(u32)(bits & 0xffffff) * 0x1p-24f;
  return sqrtf(-2 * logf(radius)) * cosf(6.283185307179586f * turn);
}
)";

}  // namespace pipeshard::cuda
