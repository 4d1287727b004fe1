#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "tests/runtime/cuda/standin/work.h"

namespace cub {

template <typename T>
struct DoubleBuffer {
  DoubleBuffer(T* current, T* alternate) : d_buffers{current, alternate} {}

  T* Current() { return d_buffers[selector]; }
  T* Alternate() { return d_buffers[selector ^ 1]; }

  T* d_buffers[2];
  int selector = 0;
};

struct DeviceRadixSort {
  // For unsigned keys. Each 8 bits are a pass, which moves the items to the other buffer.
  template <typename Key, typename Value>
  static cudaError_t SortPairs(void* space, size_t& bytes, DoubleBuffer<Key>& keys,
                               DoubleBuffer<Value>& values, int64_t count, int begin_bit,
                               int end_bit, cudaStream_t stream) {
    constexpr int kKeyBits = 8 * sizeof(Key);
    if (begin_bit < 0 || end_bit <= begin_bit || end_bit > kKeyBits) return cudaErrorInvalidValue;
    const int passes = (end_bit - begin_bit + 7) / 8;
    const size_t needed = 2048 * passes + 1024 * (count / 2048 + 2);
    if (space == nullptr) {
      bytes = needed;
      return cudaSuccess;
    }
    if (bytes < needed) return cudaErrorInvalidValue;
    std::vector<pipeshard::standin::Access> accesses = {{space, bytes, true}};
    for (Key* list : keys.d_buffers) accesses.push_back({list, count * sizeof(Key), true});
    for (Value* list : values.d_buffers) accesses.push_back({list, count * sizeof(Value), true});
    const Key* const keys_in = keys.Current();
    const Value* const values_in = values.Current();
    keys.selector ^= passes % 2;
    values.selector ^= passes % 2;
    const Key bits = (~Key{0} >> (kKeyBits - end_bit)) & (~Key{0} << begin_bit);
    return pipeshard::standin::Enqueue(
        stream, "a radix sort", accesses,
        [=, keys_out = keys.Current(), values_out = values.Current()] {
          std::vector<std::pair<Key, Value>> items(count);
          for (int64_t i = 0; i < count; ++i) items[i] = {keys_in[i], values_in[i]};
          std::stable_sort(items.begin(), items.end(), [=](const auto& a, const auto& b) {
            return (a.first & bits) < (b.first & bits);
          });
          for (const auto& used : accesses)
            std::memset(const_cast<void*>(used.data), 0xff, used.bytes);
          for (int64_t i = 0; i < count; ++i) {
            keys_out[i] = items[i].first;
            values_out[i] = items[i].second;
          }
        });
  }
};

}  // namespace cub
