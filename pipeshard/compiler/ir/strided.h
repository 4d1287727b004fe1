// Where a tensor's elements lie. Transposes, slices and broadcasts only change this description.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "pipeshard/base/ids.h"
#include "pipeshard/base/shape.h"
#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

struct Strided {
  static Strided Dense(const TensorType& type, int storage = 0);

  bool IsDense() const;
  Strided Transposed(const std::vector<int>& permutation) const;
  Strided Sliced(int axis, int64_t begin, int64_t end) const;
  // Aligns the last dimensions, as NumPy does.
  Strided BroadcastTo(const Shape& target) const;
  // Nothing if no strides describe it, so that the elements have to be copied first.
  std::optional<Strided> Reshaped(const Shape& target) const;

  // The position of each element in the storage, in row-major order.
  std::vector<int64_t> Positions() const;

  // This view has an element for each index of `domain`, which has its shape and repeats no place.
  // The result has it for each index of `part`, another view of the domain's storage. Nothing if
  // `part` leaves the domain, or if no strides describe the result.
  std::optional<Strided> Following(const Strided& domain, const Strided& part) const;

  // As a kernel has it, if the storage begins that many bytes into the slot.
  proto::View At(SlotId slot, int64_t bytes) const;

  bool operator==(const Strided&) const = default;

  int storage = 0;
  int64_t offset = 0;  // In elements, like the strides.
  DType dtype = DType::kFloat32;
  Shape shape;
  Shape strides;
};

}  // namespace pipeshard
