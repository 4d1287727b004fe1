// Matrix products, norms, attention and the losses over classes.
#include <cmath>
#include <limits>

#include "pipeshard/compiler/image_ops.h"
#include "pipeshard/compiler/import/torch/translation.h"
#include "pipeshard/compiler/layers/attention.h"
#include "pipeshard/compiler/layers/indexing.h"
#include "pipeshard/compiler/layers/losses.h"
#include "pipeshard/compiler/layers/norms.h"
#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard::aten {
namespace {

// A vector stands for a row on the left, and for a column on the right.
Value MultiplyAny(Value a, Value b) {
  return MatMul(WithRank(a, 2), b.rank() == 1 ? Reshape(b, {b.dim(0), 1}) : b);
}

Translator Multiplying(const char* second) {
  return [=](Translation& call) {
    const Value a = call.Self();
    return MultiplyAny(a, call.Tensor(second));
  };
}

Translator AddingProduct(const char* first, const char* second) {
  return [=](Translation& call) {
    const Value a = call.Tensor(first);
    const Value product = MatMul(a, call.Tensor(second)) * call.Number("alpha", 1);
    const Value addend = call.Self();
    const double beta = call.Number("beta", 1);
    return beta == 0 ? product : product + addend * beta;
  };
}

Value TranslateLinear(Translation& call) {
  const Value x = WithRank(call.Self(), 2);
  const Value weight = WithRank(call.Tensor("weight"), 2);
  return Linear(x, weight, call.Tensor("bias"));
}

Value OrConstant(Value given, Value like, double value, const Shape& shape) {
  return given.valid() ? given : Broadcast(ScalarLike(like, value), shape);
}

Value TranslateNorm(Translation& call) {
  const Value x = call.Self();
  const Shape sizes = call.Ints("normalized_shape");
  const int axis = x.rank() - static_cast<int>(sizes.size());
  const Value scale = OrConstant(call.Tensor("weight"), x, 1, sizes);
  const double epsilon = call.Number("eps", std::numeric_limits<float>::epsilon());
  return call.op() == "rms_norm" ? RmsNormFrom(axis, x, scale, epsilon)
                                 : LayerNormFrom(axis, x, scale, call.Tensor("bias"), epsilon);
}

// They follow the means over the rows of each row's own.
void UpdateInstanceStatistics(Translation& call, Value x) {
  const Value planes = Reshape(x, {x.dim(0), x.dim(1), -1});
  const Value means = Mean(planes, {2});
  const Value variances =
      Sum((planes - means) * (planes - means), {2}) * (1 / static_cast<double>(planes.dim(2) - 1));
  const double share = call.Number("momentum");
  for (const auto& [name, own] : {std::pair("running_mean", means), {"running_var", variances}})
    call.Write(name, call.Tensor(name) * (1 - share) + Reshape(Mean(own, {0}), {-1}) * share);
}

Value TranslateChannelNorm(Translation& call) {
  const Value x = call.Self();
  const Value scale = OrConstant(call.Tensor("weight"), x, 1, {x.dim(1)});
  const Value bias = OrConstant(call.Tensor("bias"), x, 0, {x.dim(1)});
  const double epsilon = call.Number("eps");
  if (call.op() == "group_norm") return GroupNorm(x, call.Int("num_groups"), scale, bias, epsilon);
  call.Ignore("momentum");
  const bool measures = call.Flag("training") || call.Flag("use_input_stats");
  if (measures && call.op() == "instance_norm") {
    if (call.Has("running_mean")) UpdateInstanceStatistics(call, x);
    return GroupNorm(x, x.dim(1), scale, bias, epsilon);
  }
  if (measures) {
    const BatchMoments moments(x);
    if (moments.count < 2) return call.module().Fail("it needs more than 1 value for each channel");
    if (call.Has("running_mean")) {
      const double share = call.Number("momentum");
      call.Write("running_mean", moments.NextMean(call.Tensor("running_mean"), share));
      call.Write("running_var",
                 moments.NextVariance(call.Tensor("running_var"), share, /*is_unbiased=*/true));
    }
    return FixedBatchNorm(x, {scale, bias, moments.mean, moments.variance}, epsilon);
  }
  const Value mean = call.Tensor("running_mean");
  return FixedBatchNorm(x, {scale, bias, mean, call.Tensor("running_var")}, epsilon);
}

// As [batch, heads, rows, columns], of an attention whose result has those leading sizes.
Value InFourAxes(Value x, const Shape& leading) {
  x = WithRank(x, 4);
  if (leading.size() <= 2) return x;
  const Shape outer(leading.begin(), leading.end() - 1);
  const Shape inner = Dims(x, x.rank() - 3, x.rank());
  return Reshape(Broadcast(x, Joined(outer, inner)), Joined({NumElements(outer)}, inner));
}

Value WithHeads(Value x, int64_t heads) {
  const Value apart = Reshape(x, {x.dim(0), x.dim(1), 1, x.dim(2), x.dim(3)});
  const Shape repeated = {x.dim(0), x.dim(1), heads / x.dim(1), x.dim(2), x.dim(3)};
  return Reshape(Broadcast(apart, repeated), {x.dim(0), heads, x.dim(2), x.dim(3)});
}

Value TranslateAttention(Translation& call) {
  call.Ignore("enable_gqa");
  const Shape leading(call.shape().begin(), call.shape().end() - 2);
  const int64_t heads = leading.empty() ? 1 : leading.back();
  const auto operand = [&](const char* name) {
    const Value x = InFourAxes(call.Tensor(name), leading);
    return Broadcast(x,
                     Joined({NumElements(leading) / std::max<int64_t>(heads, 1)}, Dims(x, 1, 4)));
  };
  const Value query = WithHeads(operand("query"), heads);
  const Value key = operand("key");
  const Value value = operand("value");
  const AttentionOptions options = {
      .scale = call.Number("scale", 1 / std::sqrt(static_cast<double>(query.dim(3)))),
      .causal = call.Flag("is_causal"),
      .mask = call.Has("attn_mask") ? InFourAxes(call.Tensor("attn_mask"), leading) : Value(),
      .dropout = call.Number("dropout_p")};
  return Attention(query, key, value, options);
}

// A bad label that reached a device would end the job. So if all of an input, but for a shift by
// one, becomes labels, the launcher checks it.
void NoteLabelRange(Value labels, int64_t classes) {
  Module& module = Module::Of(labels);
  const Node& node = module.producer(Module::IdOf(labels));
  if (const auto* input = node.As<InputSource>()) {
    proto::Input& description = module.tables().inputs[input->index].description;
    if (description.type() != proto::INT64 || description.is_setting()) return;
    description.mutable_range()->set_limit(classes);
    description.mutable_range()->set_allows_ignored_label(true);
    return;
  }
  const auto* slicing = node.As<Slicing>();
  const bool takes_all =
      slicing == nullptr || (slicing->whole > 3 && labels.dim(slicing->axis) + 1 >= slicing->whole);
  if (!takes_all || !(node.op->IsView() || node.As<Concatenation>() != nullptr)) return;
  for (const Value part : module.Handles(node.operands)) NoteLabelRange(part, classes);
}

Value TranslateClassLoss(Translation& call) {
  enum Reduction { kEach, kMean, kSum };
  const Value given = WithRank(call.Self(), 2);
  const Value scores = Transpose(given, ClassesLast(given.rank()));
  const Value target = call.Tensor("target");
  const ClassLossOptions options = {call.Tensor("weight"), call.Number("label_smoothing"),
                                    call.Int("ignore_index", kIgnoredLabel)};
  WeightedLosses parts;
  if (IsFloat(target.dtype())) {
    parts = CrossEntropyOfShares(scores, Transpose(WithRank(target, 2), ClassesLast(given.rank())),
                                 options);
  } else {
    if (options.ignored_label == kIgnoredLabel) NoteLabelRange(target, scores.dim(-1));
    const auto loss =
        call.op() == "cross_entropy_loss" ? CrossEntropyOfLabels : NegativeLogLikelihood;
    parts = loss(scores, Reshape(target, Dims(scores, 0, scores.rank() - 1)), options);
  }
  const int64_t reduction = call.Int("reduction", kMean);
  if (reduction == kEach) return parts.losses;
  return reduction == kSum ? SumAll(parts.losses) : WeightedMean(parts);
}

Value TranslateRoutedProduct(Translation& call) {
  const Value x = call.Self();
  const Value matrices = call.Tensor("matrices");
  return RoutedProduct(x, matrices, call.Tensor("experts"), call.Flag("sums_slots"));
}

// Rows that are sorted by expert, with the end of each expert's. Those after the last end give
// zeros.
Value TranslateGroupedProduct(Translation& call) {
  const Value x = call.Self();
  const Value matrices = call.Tensor("mat2");
  const Value ends = call.Tensor("offs");
  if (x.rank() != 2 || matrices.rank() != 3 || !ends.valid())
    return call.module().Fail("it takes a matrix, a stack of matrices, and offsets");
  const Value passed =
      Total(Cast(LessEqual(ends, Positions(call.module(), x.dim(0), 0, 2)), DType::kInt64), {1});
  const Value last = ScalarLike(passed, static_cast<double>(matrices.dim(0) - 1));
  const Value y = RoutedProduct(Reshape(x, {x.dim(0), 1, x.dim(1)}), matrices,
                                Minimum(passed, last), /*sums_slots=*/false);
  return Select(LessEqual(passed, last), Reshape(y, call.shape()), ScalarLike(x, 0));
}

}  // namespace

OpTable LayerOps() {
  return {
      {"linear", TranslateLinear},
      {"matmul", Multiplying("other")},
      {"mm", Multiplying("mat2")},
      {"bmm", Multiplying("mat2")},
      {"mv", Multiplying("vec")},
      {"dot", Multiplying("tensor")},
      {"addmm", AddingProduct("mat1", "mat2")},
      {"baddbmm", AddingProduct("batch1", "batch2")},
      {"routed_product", TranslateRoutedProduct},
      {"_grouped_mm", TranslateGroupedProduct},
      {"layer_norm", TranslateNorm},
      {"rms_norm", TranslateNorm},
      {"group_norm", TranslateChannelNorm},
      {"batch_norm", TranslateChannelNorm},
      {"instance_norm", TranslateChannelNorm},
      {"scaled_dot_product_attention", TranslateAttention},
      {"cross_entropy_loss", TranslateClassLoss},
      {"nll_loss_nd", TranslateClassLoss},
      {"nll_loss", TranslateClassLoss},
  };
}

}  // namespace pipeshard::aten
