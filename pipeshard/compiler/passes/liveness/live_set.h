// Which elements of a tensor can matter to a step's results. A value of the graph says so for each
// batch, and a set only knows where in the tensor that value's elements lie.
#pragma once

#include <optional>
#include <vector>

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// It may hold too much, and never too little: whatever it cannot express becomes all elements. A
// new set is empty.
class LiveSet {
 public:
  static LiveSet All();
  // Where `mask` is true. It has bools that broadcast to `shape`, the tensor's.
  static LiveSet Where(Value mask, const Shape& shape);

  bool is_all() const { return is_all_; }
  bool is_empty() const { return !is_all_ && marks_.empty(); }
  void Add(const LiveSet& other);

  // The elements of an op's operand that this part of one of its results follows from.
  LiveSet InOperand(const FactorRule& rule, const OpTypes& types, int result, int operand) const;
  // The same indices in a tensor of another last dimension.
  LiveSet InRowsOf(const Shape& own, const Shape& other) const;

  // The same elements after a reshape.
  LiveSet In(const Shape& shape) const;

  // These take the tensor's shape. The set must be neither all nor empty.
  bool VariesAlong(const Shape& shape, int dim) const;
  // Bools of the tensor's rank that broadcast to it. The set is the union of the parts.
  std::vector<Value> Parts(const Shape& shape) const;
  Value Mask(const Shape& shape) const;

 private:
  // Along it, the tensor's row-major positions are `stride` apart. A reshape keeps that.
  struct Axis {
    int64_t size = 1;
    int64_t stride = 1;
    bool operator==(const Axis&) const = default;
  };
  // One bool for each index of the axes, which are joined where they can be.
  struct Mark {
    Value bools;
    std::vector<Axis> axes;
    bool operator==(const Mark&) const = default;
  };
  using Places = std::vector<DimFactor>;

  static Mark MarkAt(Value bools, const Places& places, const Shape& shape);
  static std::optional<Places> PlacesOf(const Mark& mark, const Shape& shape);
  template <typename Move>
  LiveSet Moved(const Shape& from, const Shape& to, const Move& move) const;

  bool is_all_ = false;
  std::vector<Mark> marks_;
};

}  // namespace pipeshard
