// Takes the place of the back end's file, with the layouts that PTX's manual gives.
#pragma once

#include <array>
#include <utility>
#include <vector>

#include "tests/runtime/cuda/emulation/intrinsics.h"

namespace pipeshard::cuda {

template <bool kTransposes>
void LoadFourMatrices(uint32_t (&pairs)[4], const uint4* row) {
  struct Part {
    std::array<uint16_t, 8> row;
    uint32_t* pairs;
  } mine = {std::bit_cast<std::array<uint16_t, 8>>(*row), pairs};
  standin::MeetInWarp(~0U, &mine, [](void* const* parts, unsigned lanes) {
    const auto part = [&](unsigned lane) { return static_cast<Part*>(parts[lane]); };
    for (unsigned lane = 0; lane < lanes; ++lane) {
      for (unsigned matrix = 0; matrix < 4; ++matrix) {
        const auto at = [&](unsigned column) -> uint32_t {
          return kTransposes ? part(8 * matrix + column)->row[lane / 4]
                             : part(8 * matrix + lane / 4)->row[column];
        };
        part(lane)->pairs[matrix] = at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16;
      }
    }
  });
}

inline void LoadMatrices(uint32_t (&pairs)[4], const uint4* row) {
  LoadFourMatrices<false>(pairs, row);
}

inline void LoadTransposedMatrices(uint32_t (&pairs)[4], const uint4* row) {
  LoadFourMatrices<true>(pairs, row);
}

inline void MultiplyAdd(float (&c)[4], const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high) {
  struct Part {
    float* c;
    const uint32_t* a;
    uint32_t b[2];
  } mine = {c, a, {b_low, b_high}};
  standin::MeetInWarp(~0U, &mine, [](void* const* parts, unsigned lanes) {
    float rows[16][16];
    float columns[8][16];
    const auto unpack = [](uint32_t pair, float* to) {
      to[0] = __uint_as_float(pair << 16);
      to[1] = __uint_as_float(pair & 0xffff0000);
    };
    for (unsigned lane = 0; lane < lanes; ++lane) {
      const Part& part = *static_cast<Part*>(parts[lane]);
      for (int i = 0; i < 4; ++i)
        unpack(part.a[i], &rows[lane / 4 + i % 2 * 8][lane % 4 * 2 + i / 2 * 8]);
      for (int i = 0; i < 2; ++i) unpack(part.b[i], &columns[lane / 4][lane % 4 * 2 + i * 8]);
    }
    for (unsigned lane = 0; lane < lanes; ++lane) {
      for (int i = 0; i < 4; ++i) {
        float sum = 0;
        for (int k = 0; k < 16; ++k)
          sum += rows[lane / 4 + i / 2 * 8][k] * columns[lane % 4 * 2 + i % 2][k];
        static_cast<Part*>(parts[lane])->c[i] += sum;
      }
    }
  });
}

// A copy spoils its target at once, and arrives only when its thread waits for it.
inline std::vector<std::pair<uint4*, uint4>>& PendingCopies() {
  static thread_local std::array<std::vector<std::pair<uint4*, uint4>>, 1024> by_thread;
  return by_thread[standin::ThreadNumber()];
}

inline void BeginCopy(uint4* shared, const void* global, bool exists) {
  PendingCopies().emplace_back(shared, exists ? *static_cast<const uint4*>(global) : uint4{});
  *shared = standin::Undefined<uint4>();
}

inline void AwaitCopies() {
  for (const auto& [target, bytes] : std::exchange(PendingCopies(), {})) *target = bytes;
}

inline float FastExp2(float x) { return exp2f(x); }

}  // namespace pipeshard::cuda
