// The ops that a graph is built from. Axes may be negative, and then count from the end.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "pipeshard/compiler/graph.h"

namespace pipeshard {

// Pointwise. Operands have one type, and broadcast as in NumPy.
Value operator+(Value a, Value b);
Value operator-(Value a, Value b);
Value operator*(Value a, Value b);
Value operator/(Value a, Value b);
Value operator+(Value a, double b);
Value operator*(Value a, double b);
Value operator-(Value x);
Value Abs(Value x);
Value Sqrt(Value x);
Value Exp(Value x);
Value Log(Value x);
Value Tanh(Value x);
Value Sigmoid(Value x);
Value Erf(Value x);
Value Sin(Value x);
Value Cos(Value x);
Value Pow(Value base, Value exponent);
Value Maximum(Value a, Value b);
Value Minimum(Value a, Value b);
Value Equal(Value a, Value b);
Value Less(Value a, Value b);
Value LessEqual(Value a, Value b);
Value Select(Value condition, Value if_true, Value if_false);
Value Cast(Value x, DType dtype);
// A scalar of the type and in the graph of `like`.
Value ScalarLike(Value like, double value);

Value Relu(Value x);
Value Silu(Value x);
Value Gelu(Value x);
Value GeluTanh(Value x);  // GPT-2's approximation.

// In a training step, zeroes each element with probability `rate` and scales up the others. The
// choice depends only on the seed, the step, which of the graph's dropouts this is, and the
// element's position, so it is the same under every layout.
Value Dropout(Value x, double rate);

// The same elements, through which no gradient passes.
Value Detach(Value x);

// One size may be -1, and then takes what is left.
Value Reshape(Value x, Shape shape);
Value Transpose(Value x, const std::vector<int>& permutation);
Value Broadcast(Value x, const Shape& shape);
Value Slice(Value x, int axis, int64_t begin, int64_t end);
Value Concat(const std::vector<Value>& parts, int axis);

// As in NumPy: leading dimensions are batches, and broadcast.
Value MatMul(Value a, Value b);
// x[...,in] and weight[out,in], as in PyTorch.
Value Linear(Value x, Value weight, Value bias = {});

// These keep the reduced axes, at size 1.
Value Sum(Value x, const std::vector<int>& axes);
Value Mean(Value x, const std::vector<int>& axes);

// The rows of `table` that the int64 `indices` name.
Value Embedding(Value table, Value indices);

// Along the last axis.
Value Softmax(Value x);
Value LayerNorm(Value x, Value scale, Value bias = {}, double epsilon = 1e-5);
Value RmsNorm(Value x, Value scale, double epsilon = 1e-6);

struct AttentionOptions {
  std::optional<double> scale = {};  // By default 1 / sqrt(width).
  bool causal = false;
  // Broadcasts to [batch, heads, queries, keys]. A bool says which keys are seen; a float is added
  // to the scores, and may train.
  Value mask = {};
  // Unless it is 0, a score x becomes soft_cap * tanh(x / soft_cap), before the mask.
  double soft_cap = 0;
  Value sinks = {};    // [heads]: one more score for each query, whose value is zeros.
  double dropout = 0;  // Of the weights, as Dropout does it.
};

// Operands are [batch, heads, length, width]. Keys and values may have fewer heads, each of which
// then serves a group of query heads. Memory is linear in the length, also with a mask that
// pointwise ops make of vectors along the queries and along the keys.
Value Attention(Value query, Value key, Value value, const AttentionOptions& options = {});

}  // namespace pipeshard
