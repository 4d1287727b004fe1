// A factor rule names an op's dimensions as einsum does, and so says how the op can be split.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "pipeshard/base/shape.h"
#include "pipeshard/mesh/layout.h"

namespace pipeshard {

struct OpTypes {
  std::vector<TensorType> operands;
  std::vector<TensorType> results;
};

// Running the op on an interval of a factor gives that interval of each result that has the
// factor, and a partial value of each result that lacks it.
struct FactorRule {
  struct Factor {
    int64_t size = 1;
    bool splittable = true;
    Partial::Kind reduction = Partial::Kind::kSum;
    // Whether the op has to know which tile it has, as with the rows of a table. Such a factor
    // splits only over devices, and only as a whole.
    bool needs_position = false;
  };
  // For each dimension of a tensor, the factors whose product it is, outermost first. A dimension
  // that lists none is broadcast or cannot be split.
  using Dims = std::vector<std::vector<int>>;

  // A part of a factor, seen as [outer, size, inner].
  struct Part {
    int factor = 0;
    int64_t size = 1;
    int64_t inner = 1;
    auto operator<=>(const Part&) const = default;
  };

  // Each tensor gets a pattern with a letter for each dimension, or '_' for one that cannot be
  // split. A dimension of size 1 broadcasts. Spare patterns are for optional tensors.
  static FactorRule FromPatterns(const OpTypes& types, const std::vector<std::string>& operands,
                                 const std::vector<std::string>& results);

  int AddFactor(Factor factor);
  // Marks the factor of a dimension, if it has one.
  void NeedsPosition(const std::vector<int>& dim);
  // The rule for splits in which the op is not told its tile.
  FactorRule WithoutPositions() const;

  // Which part of a splittable factor `place` is, in a tensor with `dims`; and the reverse.
  std::optional<Part> PartAt(const Dims& dims, const DimFactor& place) const;
  std::optional<DimFactor> PlaceOf(const Dims& dims, const Part& part) const;

  std::vector<Factor> factors;
  std::vector<Dims> operands;
  std::vector<Dims> results;
};

// A pattern of `count` distinct capitals, with '_' at `whole_axis` if there is one.
std::string Letters(size_t count, std::optional<size_t> whole_axis = std::nullopt);

}  // namespace pipeshard
