#include "tests/support/op_cases.h"

#include "pipeshard/compiler/image_ops.h"

namespace pipeshard {
namespace {

using Values = const std::vector<Value>&;

Value Positive(Value x) { return x * x + 0.5; }

Value Indices(Value like, const Shape& shape, const std::vector<int64_t>& values) {
  return AddConstant(Module::Of(like), Array(Tensor::Integers(shape, values)));
}

void AddPointwiseCases(std::vector<OpCase>& cases) {
  const std::vector<std::pair<std::string, Value (*)(Value)>> unary = {
      {"neg", [](Value x) { return -x; }},
      {"abs", Abs},
      {"sqrt", [](Value x) { return Sqrt(Positive(x)); }},
      {"exp", Exp},
      {"expm1", [](Value x) { return Pointwise(proto::FN_EXPM1, {x}, DType::kFloat32); }},
      {"log", [](Value x) { return Log(Positive(x)); }},
      {"tanh", Tanh},
      {"sigmoid", Sigmoid},
      {"erf", Erf},
      {"sin", Sin},
      {"cos", Cos},
      {"copy", CopyOf},
      {"relu", Relu},
      {"silu", Silu},
      {"gelu", Gelu},
      {"gelu_tanh", GeluTanh},
      {"cube", [](Value x) { return Pow(x, ScalarLike(x, 3)); }},
      {"rsqrt", [](Value x) { return Pow(Positive(x), ScalarLike(x, -0.5)); }},
      {"truncate", [](Value x) { return x * Cast(Cast(x * 3, DType::kInt64), DType::kFloat32); }},
      {"index", [](Value x) { return x * Cast(Iota(Module::Of(x), x.shape()), DType::kFloat32); }}};
  for (const auto& [name, function] : unary) {
    cases.push_back({name, {{3, 5}}, [apply = function](Values x) { return apply(x[0]); }});
  }
  const std::vector<std::pair<std::string, Value (*)(Value, Value)>> binary = {
      {"add", [](Value a, Value b) { return a + b; }},
      {"sub", [](Value a, Value b) { return a - b; }},
      {"mul", [](Value a, Value b) { return a * b; }},
      {"div", [](Value a, Value b) { return a / Positive(b); }},
      {"pow", [](Value a, Value b) { return Pow(Positive(a), b); }},
      {"max", Maximum},
      {"min", Minimum},
      {"select", [](Value a, Value b) { return Select(Less(a, b), a * 2, b); }}};
  for (const auto& [name, function] : binary) {
    cases.push_back(
        {name, {{3, 1, 4}, {2, 4}}, [apply = function](Values x) { return apply(x[0], x[1]); }});
  }
}

void AddShapeCases(std::vector<OpCase>& cases) {
  cases.insert(cases.end(),
               {{"reshape",
                 {{4, 6}},
                 [](Values x) {
                   return Reshape(x[0], {4, 3, 2});
                 }},
                {"merge",
                 {{4, 3, 2}},
                 [](Values x) {
                   return Reshape(Tanh(Reshape(x[0], {12, 2})), {4, 6});
                 }},
                {"reshape_coprime",
                 {{2, 3, 2}},
                 [](Values x) {
                   return Reshape(x[0], {2, 2, 3});
                 }},
                {"transpose",
                 {{2, 3, 4}},
                 [](Values x) {
                   return Transpose(x[0], {0, 2, 1});
                 }},
                {"broadcast",
                 {{2, 1, 4}},
                 [](Values x) {
                   return Broadcast(x[0], {2, 3, 4});
                 }},
                {"slice", {{3, 6}}, [](Values x) { return Slice(x[0], 1, 1, 4); }},
                {"disjoint_slices",
                 {{3, 7}},
                 [](Values x) { return Slice(x[0], 1, 0, 2) * Slice(x[0], 1, 4, 6); }},
                {"overlapping_slices",
                 {{3, 5}},
                 [](Values x) { return Slice(x[0], 1, 0, 3) * Slice(x[0], 1, 2, 5); }},
                {"concat",
                 {{3, 2}, {3, 4}},
                 [](Values x) {
                   return Concat({x[0], x[1], x[0]}, 1);
                 }},
                {"pad", {{3, 2}}, [](Values x) { return Pad(x[0], 1, 1, 2); }},
                {"take",
                 {{3, 4, 2}},
                 [](Values x) {
                   return Take(x[0], Indices(x[0], {3}, {3, -1, 0}), 1, true);
                 }},
                {"embedding",
                 {{5, 3}},
                 [](Values x) {
                   return Embedding(x[0], Indices(x[0], {5, 2}, {0, 4, 4, 1, 2, 2, 0, 1, 4, 4}));
                 }},
                {"gather_rows", {{2, 3, 2}}, [](Values x) {
                   return GatherRows(x[0], Indices(x[0], {2, 2}, {2, 0, 1, 1}), false);
                 }}});
}

void AddProductCases(std::vector<OpCase>& cases) {
  const auto product = [](Values x) { return MatMul(x[0], x[1]); };
  const auto swap = [](Value x) { return SwapAxes(x, -1, -2); };
  cases.insert(
      cases.end(),
      {{"matmul", {{3, 4}, {4, 5}}, product},
       {"matmul_vector", {{3, 4}, {4}}, product},
       {"matmul_batched", {{2, 1, 3, 4}, {3, 4, 2}}, product},
       {"matmul_tn", {{2, 4, 3}, {2, 4, 5}}, [=](Values x) { return MatMul(swap(x[0]), x[1]); }},
       {"matmul_tt",
        {{2, 4, 3}, {2, 5, 4}},
        [=](Values x) { return MatMul(swap(x[0]), swap(x[1])); }},
       {"linear", {{2, 3, 4}, {5, 4}, {5}}, [](Values x) { return Linear(x[0], x[1], x[2]); }}});
}

void AddRowCases(std::vector<OpCase>& cases) {
  cases.insert(
      cases.end(),
      {{"sum",
        {{2, 3, 2, 4}},
        [](Values x) {
          return Sum(x[0], {1, 3});
        }},
       {"mean", {{3, 4}}, [](Values x) { return x[0] - Mean(x[0], {0}); }},
       {"reduce_max", {{3, 4, 2}}, [](Values x) { return Reduce(x[0], proto::Reduce::MAX, {1}); }},
       {"sum_of_squares", {{3, 4}}, [](Values x) { return x[0] * SumOfSquares(x[0]); }},
       {"cumsum", {{2, 4, 3}}, [](Values x) { return CumSum(x[0], 1, /*reverse=*/false); }},
       {"softmax", {{3, 2, 5}}, [](Values x) { return Softmax(x[0]); }},
       {"cross_entropy",
        {{4, 5}},
        [](Values x) {
          return CrossEntropyLosses(x[0], Indices(x[0], {4}, {4, -100, 0, 2}));
        }},
       {"layer_norm", {{3, 2, 6}, {6}, {6}}, [](Values x) { return LayerNorm(x[0], x[1], x[2]); }},
       {"rms_norm", {{3, 6}, {6}}, [](Values x) { return RmsNorm(x[0], x[1]); }}});
}

void AddAttentionCases(std::vector<OpCase>& cases) {
  const Shape queries = {2, 4, 3, 2};
  const auto with_bias = [](Values x) { return Attention(x[0], x[1], x[2], {.mask = x[3]}); };
  cases.insert(
      cases.end(),
      {{"attention_causal",
        {queries, queries, queries},
        [](Values x) { return Attention(x[0], x[1], x[2], {.causal = true}); }},
       {"attention_grouped", {queries, {2, 2, 5, 2}, {2, 2, 5, 3}, {1, 4, 3, 5}}, with_bias},
       {"attention_one_key_head", {queries, {2, 1, 3, 2}, {2, 1, 3, 2}, {2, 1, 1, 3}}, with_bias},
       {"attention_capped",
        {queries, queries, queries},
        [](Values x) { return Attention(x[0], x[1], x[2], {.causal = true, .soft_cap = 0.5}); }},
       {"attention_sinks",
        {queries, {2, 2, 5, 2}, {2, 2, 5, 3}, {4}},
        [](Values x) { return Attention(x[0], x[1], x[2], {.sinks = x[3]}); }},
       {"attention_masked", {queries, queries, queries, {2, 1, 3, 3}}, [](Values x) {
          return Attention(x[0], x[1], x[2],
                           {.scale = 0.7, .mask = Less(x[3], ScalarLike(x[3], 0))});
        }}});
}

void AddRoutingCases(std::vector<OpCase>& cases) {
  const auto top = [](Value scores, int64_t k) {
    return SortedPlaces(scores, 1, k, /*descending=*/true);
  };
  cases.insert(cases.end(), {{"routed_product",
                              {{5, 1, 3}, {4, 3, 2}, {5, 4}},
                              [=](Values x) {
                                return RoutedProduct(x[0], x[1], top(x[2], 2),
                                                     /*sums_slots=*/false) *
                                       Reshape(Sum(x[2], {1}), {5, 1, 1});
                              }},
                             {"routed_sum",
                              {{5, 3, 4}, {3, 2, 4}},
                              [=](Values x) {
                                return RoutedProduct(x[0], SwapAxes(x[1], 1, 2),
                                                     top(Reshape(Sum(x[0], {2}), {5, 3}), 3),
                                                     /*sums_slots=*/true);
                              }},
                             {"scatter_add", {{3, 4, 2}}, [](Values x) {
                                return ScatterRows(x[0], Indices(x[0], {1, 4}, {4, 0, 4, 2}), 5);
                              }}});
}

void AddImageCases(std::vector<OpCase>& cases) {
  const Sliding uneven = {{2, 1}, {1, 2}, {1, 0}, {0, 1}};
  const Sliding halving = {.strides = {2, 2}, .pads_before = {1, 1}, .pads_after = {1, 0}};
  const Shape image = {3, 2, 4, 5};
  cases.push_back({"convolution", {{3, 4, 4, 4}, {4, 2, 2, 2}, {4}}, [=](Values x) {
                     return Convolution(x[0], x[1], {uneven, 2, x[2]});
                   }});
  cases.push_back({"convolution_depthwise", {image, {2, 1, 3, 3}}, [=](Values x) {
                     return Convolution(x[0], x[1], {halving, 2});
                   }});
  cases.push_back(
      {"convolution_1d", {{3, 2, 6}, {5, 2, 3}}, [](Values x) { return Convolution(x[0], x[1]); }});
  cases.push_back({"convolution_transposed", {{3, 4, 2, 2}, {4, 2, 2, 2}}, [=](Values x) {
                     return TransposedConvolution(x[0], x[1], {uneven, 2}, {1, 0});
                   }});
  cases.push_back({"max_pool", {image}, [=](Values x) {
                     return MaxPool(x[0], {3, 3}, {.sliding = halving, .ceil_mode = true});
                   }});
  cases.push_back({"average_pool", {image}, [=](Values x) {
                     return AveragePool(x[0], {2, 2}, {uneven});
                   }});
  cases.push_back({"average_pool_padded", {image}, [=](Values x) {
                     return AveragePool(x[0], {3, 3}, {halving, true, true});
                   }});
  cases.push_back({"group_norm", {{3, 4, 3}, {4}, {4}}, [](Values x) {
                     return GroupNorm(x[0], 2, x[1], x[2]);
                   }});
}

}  // namespace

const std::vector<OpCase>& OpCases() {
  static const std::vector<OpCase> kCases = [] {
    std::vector<OpCase> cases;
    AddPointwiseCases(cases);
    AddShapeCases(cases);
    AddProductCases(cases);
    AddRowCases(cases);
    AddAttentionCases(cases);
    AddRoutingCases(cases);
    AddImageCases(cases);
    return cases;
  }();
  return kCases;
}

}  // namespace pipeshard
