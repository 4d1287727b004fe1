#pragma once

#include "tests/runtime/cuda/emulation/intrinsics.h"

namespace cub {

template <typename T, int kThreads>
class BlockScan {
 public:
  // As with CUB, its next use needs a barrier first.
  struct TempStorage {
    T sums[kThreads + 1];
  };

  explicit BlockScan(TempStorage& storage) : storage_(storage) {}

  void ExclusiveSum(T value, T& before, T& total) {
    const unsigned thread = pipeshard::standin::ThreadNumber();
    storage_.sums[thread + 1] = value;
    pipeshard::standin::MeetInBlock(__LINE__, &storage_, [](void* const* parts, unsigned count) {
      T* const sums = static_cast<TempStorage*>(parts[0])->sums;
      sums[0] = count == kThreads ? T{} : pipeshard::standin::Undefined<T>();
      for (int i = 0; i < kThreads; ++i) sums[i + 1] += sums[i];
    });
    before = storage_.sums[thread];
    total = storage_.sums[kThreads];
  }

 private:
  TempStorage& storage_;
};

}  // namespace cub
