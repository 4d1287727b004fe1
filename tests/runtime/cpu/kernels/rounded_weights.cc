#include "tests/runtime/cpu/kernels/rounded_weights.h"

#include <algorithm>
#include <cmath>

#include "pipeshard/base/check.h"
#include "pipeshard/compiler/ir/strided.h"

namespace pipeshard {
namespace {

std::vector<Array> Evaluated(const Op& op, const std::vector<Array>& operands,
                             const std::vector<TensorType>& types) {
  Operands pointers;
  for (const Array& operand : operands) pointers.push_back(&operand);
  std::vector<Array> results(types.begin(), types.end());
  PIPESHARD_CHECK(op.Evaluate(pointers, results).ok());
  return results;
}

// It is the gradient of a bias that repeats nothing.
Array ScoresGradient(const Op& op, std::vector<Array> operands, std::vector<TensorType> types) {
  Shape shape = operands[1].type.shape;
  shape[3] = operands[2].dim(2);
  Array bias(TensorType{DType::kFloat32, shape});
  if (operands.size() > 4) {
    std::ranges::transform(Strided::Dense(operands[4].type).BroadcastTo(shape).Positions(),
                           bias.values.begin(), [&](int64_t at) { return operands[4][at]; });
  }
  operands.resize(4);
  operands.push_back(bias);
  types.resize(3);
  types.push_back(bias.type);
  return Evaluated(op, operands, types)[3];
}

}  // namespace

std::vector<Array> SizesOfRoundedTerms(const Op& op, double scale, std::vector<Array> operands,
                                       const std::vector<TensorType>& results) {
  const bool is_gradient = results.size() > 1;
  std::vector<Array> sizes(results.begin(), results.end());
  if (!std::all_of(operands.begin(), operands.begin() + (is_gradient ? 4 : 3),
                   [](const Array& operand) { return operand.type.dtype == DType::kBFloat16; })) {
    return sizes;
  }
  const Array ds = is_gradient ? ScoresGradient(op, operands, results) : Array();
  for (double& weighed : operands[is_gradient ? 0 : 2].values) weighed = std::abs(weighed);
  if (!is_gradient) return Evaluated(op, operands, results);

  sizes[2] = Evaluated(op, operands, results)[2];
  const Array& q = operands[1];
  const Array& k = operands[2];
  for (int64_t score = 0; score < ds.size(); ++score) {
    const int64_t query = score / k.dim(2);
    const int64_t key = query / q.dim(2) / (q.dim(1) / k.dim(1)) * k.dim(2) + score % k.dim(2);
    for (int64_t d = 0; d < q.dim(3); ++d) {
      sizes[0][query * q.dim(3) + d] += std::abs(scale * ds[score] * k[key * q.dim(3) + d]);
      sizes[1][key * q.dim(3) + d] += std::abs(scale * ds[score] * q[query * q.dim(3) + d]);
    }
  }
  return sizes;
}

}  // namespace pipeshard
