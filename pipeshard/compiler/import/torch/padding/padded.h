// A tensor of the padded run, whose real elements are known to equal the tensor of the plain run.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "pipeshard/compiler/import/torch/program.h"

namespace pipeshard::aten {

// Of finite values.
struct Bounds {
  double low = -HUGE_VAL;
  double high = HUGE_VAL;

  static Bounds Of(double value) { return {value, value}; }
  bool Is(double value) const { return low == value && high == value; }
  bool IsIndexOf(int64_t size) const { return low >= 0 && high < static_cast<double>(size); }
  Bounds operator|(Bounds other) const {
    return {std::min(low, other.low), std::max(high, other.high)};
  }
};
Bounds operator+(Bounds a, Bounds b);
Bounds operator*(Bounds a, Bounds b);

// Its index is that of [outer, padded, inner], and is real where the middle one is below `real`.
struct PaddedAxis {
  int64_t real = 1;
  int64_t padded = 1;
  int64_t outer = 1;
  int64_t inner = 1;

  bool grows() const { return real != padded; }
  bool is_plain() const { return outer == 1 && inner == 1; }
  int64_t size() const { return outer * padded * inner; }
  bool operator==(const PaddedAxis&) const = default;
};
using PaddedAxes = std::vector<PaddedAxis>;

// A bit for each axis along which its elements are padding. 0 is the real elements.
using Region = uint32_t;
constexpr Region Beyond(int axis) { return Region{1} << axis; }

class Padded {
 public:
  Padded(PaddedAxes axes, const std::function<Bounds(Region)>& bounds_in);
  explicit Padded(PaddedAxes axes, Bounds all = {})
      : Padded(std::move(axes), [all](Region) { return all; }) {}

  const PaddedAxes& axes() const { return axes_; }
  int rank() const { return static_cast<int>(axes_.size()); }
  Region growing() const { return growing_; }
  Bounds At(Region region) const { return bounds_.at(region & growing_); }
  // For a region of a result of that rank, to which it is broadcast.
  Bounds At(Region region, int rank) const { return At(region >> (rank - this->rank())); }
  bool AllPadding(const std::function<bool(Bounds)>& holds) const;
  // With the axes that `sources` names, and -1 for a new one. Of the others, only real elements.
  Padded Rearranged(PaddedAxes axes, const std::vector<int>& sources) const;

 private:
  PaddedAxes axes_;
  Region growing_ = 0;
  std::map<Region, Bounds> bounds_;
};
using MaybePadded = std::optional<Padded>;

std::optional<PaddedAxes> BroadcastAxes(const PaddedAxes& a, const PaddedAxes& b);

// One result of a call, in both runs. All of its operands are known.
struct PaddedCall {
  const Call& call;
  const std::vector<double>& numbers;
  const std::vector<double>& padded_numbers;
  const std::vector<MaybePadded>& tensors;
  const std::vector<DType>& types;
  PaddedAxes axes;  // From the result's sizes alone.

  int rank() const { return static_cast<int>(axes.size()); }
  const Argument* Find(const std::string& name) const;  // Null for None.
  const Padded& Self() const { return *Tensor(call.arguments.at(0).value); }
  // Null for what is no tensor.
  const Padded* Tensor(const Argument& argument) const;
  const Padded* Tensor(const std::string& name) const;
  DType TypeOf(const std::string& tensor) const { return types.at(Find(tensor)->index); }
  double Number(const std::string& name, double absent = 0) const;
  std::vector<int> Ints(const std::string& name) const;
  int Axis(const std::string& name, int rank) const;
};

// It gives nothing unless the result's real elements are the plain run's, and its padding is finite
// and needs no index out of range.
using PaddingRule = std::function<MaybePadded(const PaddedCall&)>;
using PaddingRules = std::map<std::string, PaddingRule>;

PaddingRules PointwisePaddingRules();
PaddingRules MovementPaddingRules();
PaddingRules LayerPaddingRules();

}  // namespace pipeshard::aten
