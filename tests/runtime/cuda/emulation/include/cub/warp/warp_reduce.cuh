#pragma once

#include "tests/runtime/cuda/emulation/intrinsics.h"

namespace cub {

template <typename T>
class WarpReduce {
 public:
  struct TempStorage {};

  explicit WarpReduce(TempStorage& /*storage*/) {}

  // The warp must be whole. Only its first lane gets the result.
  template <typename Combine>
  T Reduce(T value, Combine combine) {
    namespace standin = pipeshard::standin;
    struct Part {
      T value;
      Combine combine;
    } mine = {value, combine};
    standin::MeetInWarp(~0U, &mine, [](void* const* parts, unsigned count) {
      for (unsigned step = 1; step < count; step *= 2) {
        for (unsigned lane = 0; lane < count && parts[lane] != nullptr; lane += 2 * step) {
          Part& part = *static_cast<Part*>(parts[lane]);
          const auto* other = static_cast<const Part*>(parts[lane + step]);
          part.value = part.combine(part.value, other ? other->value : standin::Undefined<T>());
        }
      }
    });
    return standin::Lane() == 0 ? mine.value : standin::Undefined<T>();
  }
};

}  // namespace cub
