// Recurrent layers, unrolled over time.
#include <algorithm>

#include "pipeshard/compiler/import/onnx/ops/node.h"
#include "pipeshard/compiler/layers/indexing.h"

namespace pipeshard::onnx {
namespace {

constexpr int64_t kMostSteps = 4096;

enum Input { kX, kW, kR, kBias, kLengths, kFirstHidden, kFirstCell, kPeepholes };

struct State {
  Value hidden;
  Value cell;
};

// One direction of a layer. Its matrices are stacks of a square for each gate.
struct Cell {
  Value Gate(Value all, int64_t gate, int64_t gates = 1) const {
    return Slice(all, -1, gate * width, (gate + gates) * width);
  }
  Value Recurrent(Value hidden, int64_t gate, int64_t gates) const {
    return Linear(hidden, Slice(matrix, 0, gate * width, (gate + gates) * width),
                  bias.valid() ? Gate(bias, gate, gates) : bias);
  }

  State Plain(Value x, const State& last) const {
    return {(rectifies ? Relu : Tanh)(x + Recurrent(last.hidden, 0, 1)), last.cell};
  }

  State Gated(Value x, const State& last) const {
    const Value gates = Sigmoid(Gate(x, 0, 2) + Recurrent(last.hidden, 0, 2));
    const Value reset = Gate(gates, 1);
    const Value fresh = Tanh(Gate(x, 2) + (resets_late ? reset * Recurrent(last.hidden, 2, 1)
                                                       : Recurrent(reset * last.hidden, 2, 1)));
    return {fresh + Gate(gates, 0) * (last.hidden - fresh), last.cell};
  }

  State LongShort(Value x, const State& last) const {
    const Value all = x + Recurrent(last.hidden, 0, 4);
    const auto gate = [&](int64_t index, Value cell) {
      return Sigmoid(peepholes.valid() ? Gate(all, index) + Gate(peepholes, index) * cell
                                       : Gate(all, index));
    };
    const Value kept = gate(2, last.cell) * last.cell;
    const Value cell = kept + gate(0, last.cell) * Tanh(Gate(all, 3));
    return {gate(1, cell) * Tanh(cell), cell};
  }

  int64_t width = 0;
  Value matrix = {};
  Value bias = {};
  Value peepholes = {};
  bool rectifies = false;
  bool resets_late = false;
};

struct Kind {
  int64_t gates;
  State (Cell::*step)(Value, const State&) const;
  std::vector<std::string> activations;
};

// Works on [batch, time, features], so that the batch can be split.
class Unroller {
 public:
  Unroller(OnnxNode& node, Kind kind)
      : node_(node), kind_(std::move(kind)), has_rows_first_(node.Int("layout", 0) != 0) {}

  Translated Run() {
    ASSIGN_OR_RETURN(const std::string direction,
                     node_.OneOf("direction", {"forward", "reverse", "bidirectional"}));
    const int64_t directions = direction == "bidirectional" ? 2 : 1;
    RETURN_IF_ERROR(Check(directions));
    std::vector<Value> outputs;
    std::vector<Value> hiddens;
    std::vector<Value> cells;
    for (int64_t index = 0; index < directions; ++index) {
      State state = {First(kFirstHidden, index), First(kFirstCell, index)};
      outputs.push_back(Unroll(index, index == 1 || direction == "reverse", state));
      hiddens.push_back(Reshape(state.hidden, {-1, 1, width()}));
      cells.push_back(Reshape(state.cell, {-1, 1, width()}));
    }
    node_.AddOutput(RowsFirst(Concat(hiddens, 1)));
    if (kind_.gates == 4) node_.AddOutput(RowsFirst(Concat(cells, 1)));
    return has_rows_first_ ? Concat(outputs, 2) : Transpose(Concat(outputs, 2), {1, 2, 0, 3});
  }

 private:
  int64_t width() const { return node_.Input(kR).dim(2); }
  // And back.
  Value RowsFirst(Value x) const { return has_rows_first_ ? x : SwapAxes(x, 0, 1); }

  absl::Status Check(int64_t directions) {
    const Value x = RowsFirst(node_.Input(kX));
    if (x.rank() != 3 || node_.Input(kR).rank() != 3 || x.dim(1) < 1 || x.dim(1) > kMostSteps)
      return InvalidArgument("it takes three axes, and 1 to ", kMostSteps, " steps");
    const int64_t rows = kind_.gates * width();
    const Shape state = has_rows_first_ ? Shape{x.dim(0), directions, width()}
                                        : Shape{directions, x.dim(0), width()};
    const std::vector<Shape> shapes = {{directions, rows, x.dim(2)},
                                       {directions, rows, width()},
                                       {directions, 2 * rows},
                                       {x.dim(0)},
                                       state,
                                       state,
                                       {directions, 3 * width()}};
    for (int input = kW; input <= kPeepholes; ++input) {
      const Value given = node_.Input(input);
      if (given.valid() && given.shape() != shapes[input - kW])
        return InvalidArgument("its input ", input, " must be ", ShapeToString(shapes[input - kW]));
    }
    if (node_.Int("hidden_size", width()) != width() || node_.Int("input_forget", 0) != 0)
      return InvalidArgument(
          "its 'hidden_size' does not suit its weights, or it has 'input_forget'");
    return CheckActivations(directions);
  }

  absl::Status CheckActivations(int64_t directions) {
    const AttributeProto* given = node_.Attribute("activations");
    if (given == nullptr) return absl::OkStatus();
    rectifies_ = kind_.gates == 1 && std::ranges::count(given->strings(), "Relu") > 0;
    const std::vector<std::string> own =
        rectifies_ ? std::vector<std::string>{"Relu"} : kind_.activations;
    std::vector<std::string> all;
    for (int64_t i = 0; i < directions; ++i) all.insert(all.end(), own.begin(), own.end());
    if (std::ranges::equal(all, given->strings())) return absl::OkStatus();
    return InvalidArgument("only the usual activations are supported");
  }

  Value Own(Input input, int64_t direction) const {
    const Value all = node_.Input(input);
    if (!all.valid()) return all;
    return Reshape(Slice(all, 0, direction, direction + 1), Dims(all, 1, all.rank()));
  }

  Value First(Input input, int64_t direction) const {
    const Shape shape = {RowsFirst(node_.Input(kX)).dim(0), width()};
    const Value given = node_.Input(input);
    if (!given.valid()) return Zeros(node_.module(), {DType::kFloat32, shape});
    return Reshape(Slice(RowsFirst(given), 1, direction, direction + 1), shape);
  }

  // [batch, time, 1, width]. Past a row's length it gives zeros, and the state stays.
  Value Unroll(int64_t direction, bool reverses, State& state) {
    const int64_t rows = kind_.gates * width();
    const Value biases = Own(kBias, direction);
    const Cell cell = {width(),
                       Own(kR, direction),
                       biases.valid() ? Slice(biases, 0, rows, 2 * rows) : biases,
                       Own(kPeepholes, direction),
                       rectifies_,
                       kind_.gates == 3 && node_.Int("linear_before_reset", 0) != 0};
    const Value x = Linear(RowsFirst(node_.Input(kX)), Own(kW, direction),
                           biases.valid() ? Slice(biases, 0, 0, rows) : biases);
    if (!x.valid()) return x;
    const Value lengths = node_.Input(kLengths);
    std::vector<Value> outputs(x.dim(1));
    for (int64_t step = 0; step < x.dim(1); ++step) {
      const int64_t time = reverses ? x.dim(1) - 1 - step : step;
      const State next =
          (cell.*kind_.step)(Reshape(Slice(x, 1, time, time + 1), {x.dim(0), rows}), state);
      const auto unless_ended = [&](Value running, Value ended) {
        if (!lengths.valid()) return running;
        return Select(
            Less(ScalarLike(lengths, static_cast<double>(time)), Reshape(lengths, {-1, 1})),
            running, ended);
      };
      outputs[time] =
          Reshape(unless_ended(next.hidden, ScalarLike(x, 0)), {x.dim(0), 1, 1, width()});
      state = {unless_ended(next.hidden, state.hidden), unless_ended(next.cell, state.cell)};
    }
    return Concat(outputs, 1);
  }

  OnnxNode& node_;
  Kind kind_;
  bool has_rows_first_;
  bool rectifies_ = false;
};

OpEntry Unrolling(int inputs, const Kind& kind) {
  return {3, inputs, [=](OnnxNode& node) { return Unroller(node, kind).Run(); }};
}

}  // namespace

OpTable RecurrentOps() {
  return {{"RNN", Unrolling(6, {1, &Cell::Plain, {"Tanh"}})},
          {"GRU", Unrolling(6, {3, &Cell::Gated, {"Sigmoid", "Tanh"}})},
          {"LSTM", Unrolling(8, {4, &Cell::LongShort, {"Sigmoid", "Tanh", "Tanh"}})}};
}

}  // namespace pipeshard::onnx
