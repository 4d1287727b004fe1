// The ops that only the compiler uses, and the attributes that passes match on.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "pipeshard/compiler/ir/module.h"
#include "pipeshard/compiler/ops.h"
#include "pipeshard/mesh/axes.h"

namespace pipeshard {

// source.cc: values that no kernel makes.

struct InputSource {
  int index;  // Into ModuleTables::inputs.
};
struct StateSource {
  int index;  // Into ModuleTables::state.
};
struct ConstantSource {
  Array array;
};
// The sum of its operands over all microbatches, devices and stages. They have its number of
// elements, but may have other shapes.
struct Accumulation {};
// A value that another mesh sends.
struct Arrival {};

Value AddInput(Module& module, const std::string& name, const TensorType& type);
// A scalar that is set when the job runs.
Value AddSetting(Module& module, const std::string& name, DType dtype);
Value AddState(Module& module, const std::string& name, proto::State::Kind kind,
               const TensorType& type);
// The table entry of a value that AddState made.
StateEntry& EntryOf(Value state);
Value AddConstant(Module& module, Array array);
Value Scalar(Module& module, DType dtype, double value);
Value Zeros(Module& module, const TensorType& type);
// The number, if `value` is a constant with one element, or a broadcast of one.
std::optional<double> ScalarOf(Value value);
// The op of a source that needs no entry in the tables.
std::shared_ptr<const Op> AccumulationOp();
std::shared_ptr<const Op> ArrivalOp();
Value Accumulate(const std::vector<Value>& parts, const Shape& shape);
bool IsSource(const Node& node);

// pointwise.cc

struct PointwiseFunction {
  proto::Function function;
};

std::shared_ptr<const Op> PointwiseOpOf(proto::Function function);
Value Pointwise(proto::Function function, const std::vector<Value>& operands, DType result);
// The reference, for one element. Spare operands are ignored.
double ApplyFunction(proto::Function function, DType result, double x, double y, double z);
// Each element's row-major position, as int64. Once it is split, that is its row in the batch.
Value Iota(Module& module, const Shape& shape);
// A new node with the same elements, which is never simplified away.
Value CopyOf(Value x);
bool IsFunction(Value value, proto::Function function);
Value Not(Value x);
Value Floor(Value x);
Value IsNan(Value x);

// shape.cc

struct Reshaping {};
struct Broadcasting {};
struct Detaching {};
struct Transposition {
  std::vector<int> permutation;
};
struct Slicing {
  int axis;
  int64_t begin;
  int64_t whole;  // The size of the axis. In a tile of it, `begin` shrinks in proportion.
};
struct Concatenation {
  int axis;
};

std::shared_ptr<const Op> SliceOpOf(const Slicing& slicing);
std::shared_ptr<const Op> ConcatOpOf(int axis);
std::vector<int> Axes(int rank);  // 0, 1, 2 and so on.
std::vector<int> InversePermutation(const std::vector<int>& permutation);
Value SwapAxes(Value x, int first, int second);
bool SwapsLastAxes(const Transposition& transposition);
Value WithRank(Value x, int rank);  // Puts unit dimensions in front.
Value WithoutBroadcast(Value x);
Value Pad(Value x, int axis, int64_t before, int64_t after);  // With zeros.
std::optional<Shape> BroadcastShapes(const Shape& a, const Shape& b);

// matmul.cc

struct Product {
  bool transpose_a;
  bool transpose_b;
  proto::MatMul::Skipping skips = proto::MatMul::NOTHING;  // By bools, which are a third operand.
};

// Of two matrices. Where `live` is false, the result's row and its gradient must not matter.
Value ProductOfLiveRows(const Product& product, Value a, Value b, Value live);

// reduce.cc

struct Reduction {
  proto::Reduce::Kind kind;
  int begin;  // The axes from `begin` up to `end`, which stay, at size 1.
  int end;
};

Value Reduce(Value x, proto::Reduce::Kind kind, const std::vector<int>& axes);
// A scalar.
Value SumAll(Value x);
// Over all axes, which stay, at size 1.
Value SumOfSquares(Value x);
// Undoes a broadcast from `shape`.
Value SumTo(Value x, const Shape& shape);
Value CumSum(Value x, int axis, bool reverse);

// gather.cc

struct Gathering {
  bool wrap_negative;
};

// table[g or 1,n,c], indices[g or 1,i] -> [g,i,c].
Value GatherRows(Value table, Value indices, bool wrap_negative);
// The reverse, into zeros: rows[g,i,c], indices[g or 1,i] -> [g,length,c].
Value ScatterRows(Value rows, Value indices, int64_t length);
// As NumPy's take.
Value Take(Value table, Value indices, int axis, bool wrap_negative);

// routing/

struct Sorting {
  bool descending;
};
struct Routing {
  bool is_transposed;           // Whether the matrices are [out,in].
  bool gives_matrices = false;  // As their gradient does, whose operands are x, dy and experts.
};
// Moves rows between the devices of an axis that splits both tokens and experts. Its operands are
// the rows and all tokens' experts. A device gets the rows that its experts need, and zeros for the
// others; or it returns those, and gets the sums for its own tokens.
struct TokenExchange {
  int axis = 0;
  int ranks = 1;
  DimFactor tokens = {};
  int64_t experts = 0;
  bool returns = false;
};

std::shared_ptr<const Op> ExchangeOpOf(const TokenExchange& exchange);
// The factor of a routed op's rule that counts its experts, if there are several.
std::optional<FactorRule::Part> ExpertPartOf(const FactorRule& routed);

// Where the first `count` elements lie, once the axis is sorted. Of equal ones the first wins.
Value SortedPlaces(Value x, int axis, int64_t count, bool descending);
// x[t,k or 1,m] times, for each of a token's k slots, its own of matrices[e,m,n]. `experts` is
// int64 [t,k]. The result is [t,k,n], or with `sums_slots` their sum, [t,1,n]. kNoExpert gives
// zeros.
Value RoutedProduct(Value x, Value matrices, Value experts, bool sums_slots);

// norm.cc and attention.cc. The ops of the gradients have these attributes too.

struct Normalization {
  float epsilon;
  bool subtract_mean;
};
// Its operands are queries, keys and values, and then kernel.proto's extras, all of rank 4.
struct Attending {
  // Of the forward op's operands; -1 for what it lacks.
  int bias_index() const { return has_bias ? kFirstExtra : -1; }
  int sinks_index() const { return has_sinks ? kFirstExtra + (has_bias ? 1 : mask_inputs) : -1; }
  int dropout_index() const { return has_dropout ? operand_count() - 3 : -1; }
  int operand_count() const {
    return kFirstExtra + (has_bias ? 1 : mask_inputs) + (has_sinks ? 1 : 0) + (has_dropout ? 3 : 0);
  }

  static constexpr int kFirstExtra = 3;

  float scale = 1;
  bool causal = false;
  // Whether a second result, [batch,heads,length,1], has kernel.proto's statistics for the
  // gradient.
  bool keeps_statistics = false;
  bool deterministic = false;
  float soft_cap = 0;
  bool has_bias = false;
  bool has_sinks = false;
  bool has_dropout = false;
  std::optional<proto::Elementwise> mask = {};
  int mask_inputs = 0;
};

// What a dropout draws with: scalars that are set when the job runs.
struct DropoutDraw {
  Value key = {};
  Value rate = {};  // 0 in evaluation.
};

// What an attention node is made of. It has a bias or a mask's program, and not both.
struct AttentionParts {
  static AttentionParts Of(const Attending& attending, const std::vector<Value>& operands);

  Value query;
  Value key;
  Value value;
  Attending attending = {};  // Which extras it has follows from the values below.
  Value bias = {};
  std::vector<Value> mask_inputs = {};
  Value sinks = {};
  DropoutDraw dropout = {};
};

// The parts must fit together.
Value Attend(const AttentionParts& parts);

// The factor of its rule that splits an attention's queries, if it has several. They are cut into
// periods, and a device takes its tile of each, so that all have early and late ones.
std::optional<int> QueryFactorOf(const FactorRule& attention);

// random.cc
// For the graph's next dropout.
DropoutDraw DrawForDropout(Module& module, double rate);
Value DropOut(Value x, const DropoutDraw& draw);
// The arguments of DropOut, if that has made the value.
std::optional<std::pair<Value, DropoutDraw>> MatchDropout(Value dropped);
// Each element's row-major position, as a sum over the dimensions, so that a device computes only
// its own tile.
Value FlatPositions(Module& module, const Shape& shape);

// reshard.cc

// One step from a layout to another, inside the groups along some axes of a mesh.
struct Resharding {
  enum class Kind { kAllReduce, kAllGather, kReduceScatter, kTakeTile, kAllToAll };

  Kind kind = Kind::kAllReduce;
  MeshAxes axes = 0;
  DimFactor factor = {};  // That it splits or gathers.
  bool takes_max = false;
  bool joins_previous = false;  // As in proto::Collective.
  // An all-to-all goes along one axis, of `ranks` devices. It splits `factor`, and gathers this.
  DimFactor gathered = {};
  int ranks = 1;
  bool runs_beside = false;  // As in proto::Collective.
};

std::shared_ptr<const Op> ReshardOpOf(const Resharding& step);

// softmax.cc

struct SoftmaxRows {};
// A loss or its normalizer: one number for each row of logits.
struct RowStatistic {};

std::vector<double> ReferenceSoftmax(absl::Span<const double> scores);
// The loss of each label, which is 0 for an ignored one.
Value CrossEntropyLosses(Value logits, Value labels);

}  // namespace pipeshard
