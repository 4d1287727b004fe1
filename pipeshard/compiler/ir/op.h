// The description of an op. Each file in ops/ holds a family: the functions that check shapes and
// make nodes, and for each op this interface. An op stores no shapes of its own, so the same op
// serves a whole tensor and any tile of it.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "pipeshard/compiler/graph.h"
#include "pipeshard/compiler/ir/array.h"
#include "pipeshard/compiler/ir/factor_rule.h"
#include "pipeshard/compiler/ir/strided.h"
#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

struct GradientRequest {
  std::vector<Value> operands;
  std::vector<Value> results;
  Value gradient;            // Of the first result; the others are statistics that have none.
  std::vector<bool> wanted;  // Which operands will be asked for.
  std::vector<Value> gradients = {};  // Of each result, if the op differentiates all of them.
};

// What an op is lowered through. Shapes here are those of one device's tiles.
class Emitter {
 public:
  virtual ~Emitter() = default;

  virtual const OpTypes& types() const = 0;
  virtual Strided Operand(int index) = 0;
  // How a mesh splits the innermost factor of a dimension of an operand or a result, if it does.
  virtual std::optional<proto::Tiles> OperandTiles(int index, int dim) const = 0;
  virtual std::optional<proto::Tiles> ResultTiles(int index, int dim) const = 0;
  // The tile as [outside the factor, the factor, inside it].
  virtual Shape OperandAround(int index, const DimFactor& factor) const = 0;
  virtual Shape ResultAround(int index, const DimFactor& factor) const = 0;

  // Dense memory for a result, seen with the given shape.
  virtual Strided Result(int index, const Shape& shape) = 0;
  // Memory for an op that lays out a result itself, and then calls SetResult.
  virtual Strided Allocate(const TensorType& type) = 0;
  virtual void SetResult(int index, const Strided& view) = 0;

  virtual void Copy(const Strided& source, const Strided& target) = 0;
  virtual void Emit(proto::Kernel kernel, const std::vector<Strided>& inputs,
                    const std::vector<Strided>& outputs) = 0;

  const Shape& operand_shape(int index) const { return types().operands[index].shape; }
  const Shape& result_shape(int index) const { return types().results[index].shape; }
  // The same elements, dense and with the given shape; copied only if they have to be.
  virtual Strided Dense(const Strided& source, const Shape& shape) {
    if (source.IsDense()) return source.Reshaped(shape).value();
    const Strided copy = Allocate({source.dtype, source.shape});
    Copy(source, copy);
    return copy.Reshaped(shape).value();
  }
  Strided DenseOperand(int index, const Shape& shape) { return Dense(Operand(index), shape); }
};

using Operands = std::vector<const Array*>;

class Op {
 public:
  virtual ~Op() = default;

  // The name and every attribute. Ops that print alike are the same op.
  virtual std::string ToString() const = 0;
  virtual FactorRule Factors(const OpTypes& types) const = 0;

  // An existing or cheaper value that equals the op's only result, or an invalid one.
  virtual Value Simplify(const std::vector<Value>& /*operands*/,
                         const TensorType& /*result*/) const {
    return {};
  }

  // The gradient of one float operand, or an invalid value if it is zero.
  virtual Value Gradient(const GradientRequest& request, int operand) const = 0;
  virtual bool DifferentiatesAllResults() const { return false; }

  // The slow reference. The results come typed and zeroed.
  virtual absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const = 0;

  // The cost model prices an op by the kernels that this emits.
  virtual void Lower(Emitter& emitter) const = 0;
  // Whether it multiplies matrices. A stage may end between any two such ops.
  virtual bool HasProducts() const { return false; }
  // Whether its one kernel can add to its one result in place.
  virtual bool CanAccumulate() const { return false; }
  // Whether its result is its first operand's memory, seen another way.
  virtual bool IsView() const { return false; }
};

// An op with attributes that passes can read, through Match.
template <typename Attributes>
class OpWith : public Op {
 public:
  explicit OpWith(Attributes attributes) : attributes_(std::move(attributes)) {}
  const Attributes& attributes() const { return attributes_; }

 private:
  Attributes attributes_;
};

// Records in the operands' graph that a gradient cannot pass the op, and returns an invalid value.
Value RefuseSecondDerivative(const Op& op, const GradientRequest& request);

// An op that only autodiff, or a pass after it, makes.
template <typename Attributes>
class GradientOp : public OpWith<Attributes> {
 public:
  using OpWith<Attributes>::OpWith;
  Value Gradient(const GradientRequest& request, int /*operand*/) const final {
    return RefuseSecondDerivative(*this, request);
  }
};

// [product of the leading dimensions, last dimension].
inline Shape AsRows(const Shape& shape) {
  return {NumElements(absl::MakeConstSpan(shape).first(shape.size() - 1)), shape.back()};
}

}  // namespace pipeshard
