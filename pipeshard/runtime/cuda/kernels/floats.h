// An operand that is stored as float32 or as bfloat16. elements.cuh reads and writes it.
#pragma once

#include <cstdint>

namespace pipeshard::cuda {

// The elements of a wide access: 16 bytes of bfloat16, or twice 16 of float32.
inline constexpr int kWide = 8;

struct Floats {
  void* data = nullptr;
  bool is_bfloat16 = false;
};

// Whether wide accesses may begin at each multiple of kWide elements, in all of them.
template <typename... Operands>
bool AreAligned(const Operands&... operands) {
  return ((reinterpret_cast<uintptr_t>(operands.data) % 16 == 0) && ...);
}

}  // namespace pipeshard::cuda
