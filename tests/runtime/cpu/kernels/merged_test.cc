// The forms of row kernels that only the compiler's merging emits.
#include "pipeshard/compiler/ops/evaluate.h"
#include "pipeshard/plan/query/queries.h"
#include "tests/runtime/cpu/kernels/harness.h"

namespace pipeshard {
namespace {

class MergedTest : public KernelTest {
 protected:
  // Normal numbers that `type` holds, as float32.
  Value Exact(const Shape& shape, DType type) {
    Array array = As(type, Reference(Normal(shape)));
    RoundToType(array);
    return Given({DType::kFloat32, shape}, array.values);
  }

  static Array As(DType type, Array array) {
    array.type.dtype = type;
    return array;
  }

  static void ExpectClose(const Memory& memory, const Strided& view, const Array& expected) {
    const double rounding = view.dtype == DType::kBFloat16 ? 0x1p-8 : 0;
    EXPECT_TRUE(IsClose(memory.Read(view), expected, rounding, Float32Error(expected)));
  }

  static Array Plus(Array sums, const Array& terms) {
    for (int64_t i = 0; i < sums.size(); ++i) sums[i] += terms[i];
    return sums;
  }

  struct NormCase {
    Shape shape;
    DType type;
    bool subtracts_mean;
    bool has_addend;
    int sums;  // Of the scale's gradient, and then the bias's.
    bool accumulates;
  };

  void ExpectNormGradientsMatch(const NormCase& test) {
    const Value x = Exact(test.shape, test.type);
    const Value dy = Exact(test.shape, test.type);
    const Value scale = Normal({test.shape[1]});
    const Value y = test.subtracts_mean ? LayerNorm(x, scale, {}, 0.1) : RmsNorm(x, scale, 0.1);
    const Node& norm = KernelNodeOf(y);
    Module& module = Module::Of(y);
    const auto gradient = [&, node = norm](int operand) {
      return Reference(node.op->Gradient(
          {module.Handles(node.operands), module.Handles(node.results), dy, {true, true}},
          operand));
    };
    Memory memory;
    std::vector<Strided> inputs = {
        memory.Place(As(test.type, Reference(dy))), memory.Place(As(test.type, Reference(x))),
        memory.Place(Reference(scale)), memory.Place(ReferenceResults(norm)[1])};
    std::vector<Array> expected = {gradient(0), gradient(1), Reference(Sum(dy, {0}))};
    if (test.has_addend) {
      inputs.push_back(memory.Place(As(test.type, Reference(Exact(test.shape, test.type)))));
      expected[0] = Plus(expected[0], memory.Read(inputs.back()));
    }
    std::vector<Strided> outputs = {memory.Allocate({test.type, test.shape})};
    for (int i = 1; i <= test.sums; ++i) {
      outputs.push_back(memory.Place(Reference(Normal(scale.shape()))));
      if (test.accumulates) expected[i] = Plus(expected[i], memory.Read(outputs[i]));
    }
    proto::Kernel kernel;
    kernel.mutable_norm_input_gradient()->set_subtract_mean(test.subtracts_mean);
    kernel.set_accumulate(test.accumulates);
    ASSERT_OK(memory.Run(kernel, inputs, outputs));
    for (size_t i = 0; i < outputs.size(); ++i) ExpectClose(memory, outputs[i], expected[i]);
  }
};

PIPESHARD_ON_EACH_TARGET(MergedTest);

constexpr DType kMergedTypes[] = {DType::kFloat32, DType::kBFloat16};

TEST_P(MergedTest, OneKernelGivesAllGradientsOfANorm) {
  const std::vector<Shape> shapes = {{0, 8},    {37, 7},   {700, 40}, {19, 768},
                                     {9, 2056}, {3, 8192}, {2, 9000}};
  for (const Shape& shape : shapes) {
    for (const DType type : kMergedTypes) {
      for (const int sums : {0, 1, 2}) {
        const auto toss = [&] { return random_() % 2 == 0; };
        SCOPED_TRACE(absl::StrCat(TensorType{type, shape}.ToString(), ", sums ", sums));
        ExpectNormGradientsMatch(
            {shape, type, toss(), sums == 0 || toss(), sums, sums > 0 && toss()});
      }
    }
  }
}

TEST_P(MergedTest, AProgramRaisesAPeak) {
  proto::Kernel kernel;
  proto::Elementwise::Step& step = *kernel.mutable_elementwise()->add_steps();
  step.set_function(proto::FN_PEAK);
  step.add_operands(0);
  for (const int result : {0, 1}) kernel.mutable_elementwise()->add_results(result);
  for (const Shape& shape : std::vector<Shape>{{1, 1}, {3, 7}, {70, 1000}}) {
    for (const auto& [before, element, after] :
         std::vector<std::array<double, 3>>{{50, -30, 50},
                                            {20, -30, 30},
                                            {0, -INFINITY, INFINITY},
                                            {2, NAN, NAN},
                                            {NAN, 9, NAN}}) {
      Array x = As(DType::kBFloat16, Reference(Exact(shape, DType::kBFloat16)));
      x[static_cast<int64_t>(random_() % x.size())] = element;
      Memory memory;
      const Strided copy = memory.Allocate(x.type);
      const Strided peak = memory.Place(Reference(Given({DType::kFloat32, {}}, {before})));
      ASSERT_OK(memory.Run(kernel, {memory.Place(x)}, {copy, peak.BroadcastTo(shape)}));
      EXPECT_TRUE(IsClose(memory.Read(copy), x, 0, 0));
      EXPECT_TRUE(
          IsClose(memory.Read(peak), Reference(Given({DType::kFloat32, {}}, {after})), 0, 0));
      EXPECT_TRUE(
          IsRefused(memory.Run(kernel, {copy}, {copy, memory.Allocate({DType::kFloat32, shape})}),
                    "signature"));
    }
  }
}

TEST_P(MergedTest, CrossEntropySkipsTheGapsBetweenRows) {
  for (const auto& [classes, gap] : {std::pair(13, 3), {13, 2}, {16, 8}, {5003, 53}}) {
    for (const DType type : kMergedTypes) {
      const Value scores = Exact({3, classes}, type);
      const Value labels = Given({DType::kInt64, {3}}, {classes - 1.0, kIgnoredLabel, 0});
      const Value losses = CrossEntropyLosses(scores, labels);
      const Value gradient = GradientOf(losses, 0);
      Memory memory;
      const Strided logits = memory.PlaceRows(As(type, Reference(scores)), gap);
      const Strided targets = memory.Place(Reference(labels));
      const Strided totals = memory.Allocate({DType::kFloat32, {3}});
      const Strided loss = memory.Allocate({DType::kFloat32, {3}});
      const Strided dloss = memory.Place(Reference(OperandOf(gradient, 0)));
      const Strided dlogits = memory.PlaceRows(Array({type, logits.shape}), gap);
      proto::Kernel kernel;
      kernel.mutable_log_sum_exp();
      ASSERT_OK(memory.Run(kernel, {logits}, {totals}));
      kernel.mutable_cross_entropy();
      ASSERT_OK(memory.Run(kernel, {logits, targets, totals}, {loss}));
      kernel.mutable_cross_entropy_gradient();
      ASSERT_OK(memory.Run(kernel, {dloss, logits, targets, totals}, {dlogits}));
      ExpectClose(memory, loss, Reference(losses));
      ExpectClose(memory, dlogits, Reference(gradient));
    }
  }
}

}  // namespace
}  // namespace pipeshard
