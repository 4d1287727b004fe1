#include <cmath>
#include <cstring>
#include <limits>
#include <map>
#include <numeric>

#include "pipeshard/plan/kernels/functions.h"
#include "pipeshard/plan/query/queries.h"
#include "tests/runtime/cpu/kernels/harness.h"

namespace pipeshard {
namespace {

PIPESHARD_KERNEL_SUITE(ElementwiseTest);

constexpr DType kTypes[] = {DType::kFloat32, DType::kInt64, DType::kBool};

// Writes pointwise expressions of the given inputs as one kernel.
class Fused {
 public:
  Fused(const std::vector<Value>& inputs, const std::vector<Value>& results) {
    for (const Value input : inputs) numbers_.emplace(Module::IdOf(input), numbers_.size());
    for (const Value result : results) kernel.mutable_elementwise()->add_results(NumberOf(result));
  }

  proto::Kernel kernel;

 private:
  int NumberOf(Value value) {
    value = WithoutBroadcast(value);
    if (const auto known = numbers_.find(Module::IdOf(value)); known != numbers_.end()) {
      return known->second;
    }
    proto::Elementwise::Step step;
    step.set_type(ToProto(value.dtype()));
    step.set_constant(ScalarOf(value).value_or(0));
    if (const auto* pointwise = Match<PointwiseFunction>(value)) {
      step.set_function(pointwise->function);
      Module& module = Module::Of(value);
      for (const Value operand : module.Handles(module.producer(Module::IdOf(value)).operands)) {
        step.add_operands(NumberOf(operand));
      }
    }
    *kernel.mutable_elementwise()->add_steps() = step;
    return numbers_.emplace(Module::IdOf(value), numbers_.size()).first->second;
  }

  std::map<int, int> numbers_;
};

std::vector<double> EdgeValues(DType dtype) {
  if (dtype == DType::kBool) return {0, 1};
  if (dtype == DType::kInt64) return {0, 1, -1, 2, 7, -7, 1000, -123456};
  return {0,  -0.0, 1,   -1,   0.5, 2,    -3,    1e-4,  -1e-20,   3.9,       -4, 20,
          88, 88.8, -80, -200, 1e5, 3e38, -3e38, 1e-30, INFINITY, -INFINITY, NAN};
}

std::vector<std::vector<DType>> OperandTypes() {
  std::vector<std::vector<DType>> lists;
  for (const DType type : kTypes) {
    lists.insert(lists.end(), {{type}, {type, type}, {DType::kBool, type, type}});
  }
  return lists;
}

TEST_P(ElementwiseTest, EachFunctionMatchesTheReferenceAtEdgeValues) {
  for (const std::vector<DType>& types : OperandTypes()) {
    int64_t count = 1;
    for (const DType type : types) count *= std::ssize(EdgeValues(type));
    Memory memory;
    std::vector<Value> operands;
    std::vector<Strided> inputs;
    size_t period = 1;
    for (const DType type : types) {
      const std::vector<double> edges = EdgeValues(type);
      std::vector<double> values(count);
      for (int64_t i = 0; i < count; ++i) values[i] = edges[i / period % edges.size()];
      period *= edges.size();
      inputs.push_back(
          memory.Place(Reference(operands.emplace_back(Given({type, {count}}, values)))));
    }
    for (int number = proto::Function_MIN; number <= proto::Function_MAX; ++number) {
      const auto function = static_cast<proto::Function>(number);
      for (const DType type : kTypes) {
        if (function == proto::FN_PEAK || !FunctionAccepts(function, types, type)) continue;
        const Value result = Pointwise(function, operands, type);
        const Strided output = memory.Allocate(result.type());
        ASSERT_OK(memory.Run(Fused(operands, {result}).kernel, inputs, {output}));
        EXPECT_TRUE(IsClose(memory.Read(output), Array(Reference(result).ToTensor()), 1e-6, 2e-38))
            << proto::Function_Name(function) << " of " << NameOf(types.back());
      }
    }
  }
}

TEST_P(ElementwiseTest, ApproximationsHoldAcrossTheirRanges) {
  for (const double deviation : {1e-3, 2.0, 20.0}) {
    const Value x = Normal({3000}, 0, deviation);
    for (const proto::Function function :
         {proto::FN_EXP, proto::FN_EXPM1, proto::FN_LOG, proto::FN_LOG1P, proto::FN_FLOOR,
          proto::FN_TANH, proto::FN_SIGMOID, proto::FN_ERF}) {
      Memory memory;
      const Value y = Pointwise(function, {x}, DType::kFloat32);
      const Strided view = memory.Place(Reference(x));
      ASSERT_OK(memory.Run(Fused({x}, {y}).kernel, {view}, {view}));
      EXPECT_TRUE(IsClose(memory.Read(view), Reference(y), 6e-7, 2e-38))
          << proto::Function_Name(function);
    }
  }
}

TEST_P(ElementwiseTest, IntegersWrap) {
  constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
  constexpr int64_t kHighest = std::numeric_limits<int64_t>::max();
  const Value x = Integers({}, 0, 0);
  const Value minus_one = ScalarLike(x, -1);
  for (const auto& [result, expected] : {std::pair(x / minus_one, kLowest),
                                         {-x, kLowest},
                                         {Abs(x), kLowest},
                                         {x + minus_one, kHighest},
                                         {x * 2, 0}}) {
    Memory memory;
    const Strided view = memory.Allocate(x.type());
    std::memcpy(memory.data(view), &kLowest, sizeof(kLowest));
    ASSERT_OK(memory.Run(Fused({x}, {result}).kernel, {view}, {view}));
    EXPECT_EQ(*reinterpret_cast<int64_t*>(memory.data(view)), expected);
  }
}

TEST_P(ElementwiseTest, CopiesBetweenAnyArrangements) {
  for (const Shape& shape : std::vector<Shape>{{}, {3, 0}, {700}, {2, 35, 37}, {17, 1, 3}}) {
    for (const DType type : kTypes) {
      const Value x = Cast(Integers(shape, -3, 3), type);
      const Array expected = Reference(x);
      for (const Arrangement from : kArrangements) {
        for (const Arrangement to : kArrangements) {
          Memory memory;
          const Strided output = memory.Allocate(x.type(), to);
          ASSERT_OK(memory.Run(Fused({x}, {x}).kernel, {memory.Place(expected, from)}, {output}));
          EXPECT_TRUE(IsClose(memory.Read(output), expected, 0, 0));
        }
      }
    }
  }
}

TEST_P(ElementwiseTest, IndexIsTheRowMajorPositionPlusTheFirstRowIfAsked) {
  constexpr int64_t kOffset = int64_t{1} << 40;
  const TensorType type = {DType::kInt64, {3, 20, 30}};
  for (const Arrangement arrangement : kArrangements) {
    proto::Kernel kernel;
    Memory memory;
    std::vector<Strided> outputs;
    for (const int i : {0, 1}) {
      proto::Elementwise::Step& step = *kernel.mutable_elementwise()->add_steps();
      step.set_function(proto::FN_INDEX);
      step.set_type(proto::INT64);
      step.set_add_first_row(i == 1);
      kernel.mutable_elementwise()->add_results(i);
      outputs.push_back(memory.Allocate(type, arrangement));
    }
    ASSERT_OK(memory.Run(kernel, {}, outputs, kOffset));
    for (const int i : {0, 1}) {
      Array expected(type);
      std::iota(expected.values.begin(), expected.values.end(), i * kOffset);
      EXPECT_TRUE(IsClose(memory.Read(outputs[i]), expected, 0, 0));
    }
  }
}

TEST_P(ElementwiseTest, TakesAnOperandThatIsTheSameAlongRowsOrEverywhere) {
  const Shape shape = {3, 600};
  for (const Shape& repeated : std::vector<Shape>{{1, 1}, {3, 1}}) {
    const Value x = Normal(shape);
    const Value s = Normal(repeated);
    for (const Value result :
         {x - s, s - x, x / s, s / x, x * s + s, Select(Less(s, s * 2), x, x * 3),
          Select(Less(s * 2, s), x, x * 3), Select(Less(x, s), s, x - s)}) {
      Memory memory;
      const Strided output = memory.Allocate(result.type(), Arrangement::kDense);
      const std::vector<Strided> inputs = {memory.Place(Reference(x)),
                                           memory.Place(Reference(s)).BroadcastTo(shape)};
      ASSERT_OK(memory.Run(Fused({x, s}, {result}).kernel, inputs, {output}));
      EXPECT_TRUE(IsClose(memory.Read(output), Reference(result), 1e-6, 1e-6));
    }
  }
}

// Small whole numbers keep every step exact, so only a store to bfloat16 rounds. Outputs often
// overwrite inputs that others still need.
TEST_P(ElementwiseTest, RandomProgramsMatchTheReference) {
  const std::vector<Shape> shapes = {{1}, {530}, {2, 600}, {20, 33}, {3, 17, 18}, {5, 2, 3, 4}};
  const auto pick = [&](const auto& options) { return options[random_() % std::size(options)]; };
  for (int trial = 0; trial < 200; ++trial) {
    const Shape shape = pick(shapes);
    const auto arrange = [&] { return trial % 2 == 0 ? Arrangement::kDense : pick(kArrangements); };
    const auto storage = [&] {
      return trial >= 120 && random_() % 2 == 0 ? DType::kBFloat16 : DType::kFloat32;
    };
    Memory memory;
    std::vector<Value> operands;
    std::vector<Strided> inputs;
    std::vector<Strided> outputs;
    for (int i = 0; i <= trial % 5; ++i) {
      Shape own = shape;
      if (random_() % 3 == 0) {
        for (int64_t& size : own) size = random_() % 2 == 0 ? 1 : size;
      }
      operands.push_back(Cast(Integers(own, -9, 9), DType::kFloat32));
      Array stored = Reference(operands.back());
      stored.type.dtype = storage();
      inputs.push_back(memory.Place(stored, arrange()).BroadcastTo(shape));
      if (own == shape && random_() % 3 != 0) outputs.push_back(inputs.back());
    }
    if (outputs.empty() || random_() % 2 == 0) {
      outputs.push_back(memory.Allocate({storage(), shape}, arrange()));
    }
    std::vector<Value> values = operands;
    for (uint64_t steps = random_() % 9; steps > 0; --steps) {
      const std::array<Value, 3> x = {pick(values), pick(values), pick(values)};
      values.push_back(pick(std::array{x[0] + x[1], x[0] - x[1], x[0] * 2, ScalarLike(x[0], 3),
                                       Select(Less(x[0], x[1]), x[1], x[2])}));
    }
    std::vector<Value> results(outputs.size());
    for (Value& result : results) result = random_() % 3 == 0 ? values.back() : pick(values);
    ASSERT_OK(memory.Run(Fused(operands, results).kernel, inputs, outputs));
    for (size_t i = 0; i < results.size(); ++i) {
      Array expected = Reference(Broadcast(results[i], shape));
      expected.type.dtype = outputs[i].dtype;
      ASSERT_TRUE(IsClose(memory.Read(outputs[i]), Array(expected.ToTensor()), 0, 0))
          << "output " << i << " of trial " << trial;
    }
  }
}

}  // namespace
}  // namespace pipeshard
