// A block takes a row. Where it goes over the row again, the row is still in the cache.
#include "pipeshard/runtime/cuda/kernels/rows/normalize.h"

#include <cfloat>

#include "pipeshard/runtime/cuda/kernels/block_reduce.cuh"
#include "pipeshard/runtime/cuda/kernels/rows/grids.cuh"

namespace pipeshard::cuda {
namespace {

struct Row {
  template <typename Visit>
  __device__ __forceinline__ void ForEach(const Visit& visit) const {
    ForEachPack(first, first + width, are_aligned, visit);
  }

  // The place in an operand that has one element for each column.
  template <int kCount>
  __device__ PackAt<kCount> Column(PackAt<kCount> at) const {
    return {at.index - first};
  }

  __device__ float Mean(float own_sum) const {
    return BlockSum(own_sum) / static_cast<float>(width);
  }

  int64_t number;
  int64_t first;
  int64_t width;
  bool are_aligned;
};

template <typename Operands>
struct RowLaunch {
  Operands operands;
  int64_t stride;
  bool are_aligned;
};

template <typename Operands, void (*kCompute)(const Operands&, const Row&)>
__global__ void __launch_bounds__(kMostRowThreads) ForEachRow(RowLaunch<Operands> launch) {
  const int64_t width = launch.operands.width;
  for (int64_t row = blockIdx.x; row < launch.operands.rows; row += gridDim.x) {
    kCompute(launch.operands, {row, row * launch.stride, width, launch.are_aligned});
  }
}

template <typename Operands>
cudaError_t LaunchRows(void (*kernel)(RowLaunch<Operands>), const Operands& operands,
                       bool are_aligned, cudaStream_t stream, int64_t gap = 0) {
  return LaunchKernel(kernel, BlocksForRows(operands.rows),
                      ThreadsForRow(operands.width, are_aligned), stream,
                      {operands, operands.width + gap, are_aligned});
}

// The variance takes a pass of its own, which keeps it accurate when the mean is large.
__device__ void Norm(const NormRows& norm, const Row& row) {
  float mean = 0;
  if (norm.subtract_mean) {
    float sum = 0;
    row.ForEach([&](auto at) {
      const auto x = Load(norm.x, at);
      for (int i = 0; i < x.size; ++i) sum += x[i];
    });
    mean = row.Mean(sum);
  }
  float squares = 0;
  row.ForEach([&](auto at) {
    const auto x = Load(norm.x, at);
    for (int i = 0; i < x.size; ++i) squares += (x[i] - mean) * (x[i] - mean);
  });
  const float reciprocal = 1 / sqrtf(row.Mean(squares) + norm.epsilon);
  if (threadIdx.x == 0) {
    Store(norm.statistics, 2 * row.number, mean);
    Store(norm.statistics, 2 * row.number + 1, reciprocal);
  }
  row.ForEach([&](auto at) {
    auto x = Load(norm.x, at);
    const auto scale = Load(norm.scale, row.Column(at));
    const auto bias = norm.bias.data == nullptr ? decltype(x){} : Load(norm.bias, row.Column(at));
    for (int i = 0; i < x.size; ++i) x[i] = (x[i] - mean) * reciprocal * scale[i] + bias[i];
    Store(norm.result, at, x);
  });
}

__device__ void NormInputGradient(const NormRows& norm, const Row& row) {
  const float mean = Load(norm.statistics, 2 * row.number);
  const float reciprocal = Load(norm.statistics, 2 * row.number + 1);
  const auto normalized_at = [&](auto at) {
    auto x = Load(norm.x, at);
    for (int i = 0; i < x.size; ++i) x[i] = (x[i] - mean) * reciprocal;
    return x;
  };
  const auto scaled_at = [&](auto at) {
    auto dy = Load(norm.dy, at);
    const auto scale = Load(norm.scale, row.Column(at));
    for (int i = 0; i < dy.size; ++i) dy[i] *= scale[i];
    return dy;
  };
  float sum = 0;
  float products = 0;
  row.ForEach([&](auto at) {
    const auto normalized = normalized_at(at);
    const auto scaled = scaled_at(at);
    for (int i = 0; i < scaled.size; ++i) {
      sum += scaled[i];
      products += scaled[i] * normalized[i];
    }
  });
  const float shift = norm.subtract_mean ? row.Mean(sum) : 0;
  const float projection = row.Mean(products);
  row.ForEach([&](auto at) {
    const auto normalized = normalized_at(at);
    auto dx = scaled_at(at);
    for (int i = 0; i < dx.size; ++i) {
      dx[i] = (dx[i] - (projection * normalized[i] + shift)) * reciprocal;
    }
    if (norm.addend.data != nullptr) dx += Load(norm.addend, at);
    Store(norm.result, at, dx);
  });
}

// A row's largest element, and the sum of the exponentials of its elements less that.
struct Exponentials {
  float largest;
  float sum;
};

// One pass: a thread rescales its sum when its largest element rises. That starts finite, so that
// minus infinity adds 0 rather than NaN. The fast exponential errs most in the terms that count
// least.
__device__ Exponentials SumExponentials(Floats logits, const Row& row) {
  Exponentials own = {-FLT_MAX, 0};
  row.ForEach([&](auto at) {
    const auto x = Load(logits, at);
    float largest = own.largest;
    for (int i = 0; i < x.size; ++i) largest = MaxOrNan(largest, x[i]);
    float sum = 0;
    for (int i = 0; i < x.size; ++i) sum += __expf(x[i] - largest);
    own = {largest, own.sum * __expf(own.largest - largest) + sum};
  });
  const float largest = BlockMax(own.largest);
  return {largest, BlockSum(own.sum * expf(own.largest - largest))};
}

__device__ void Softmax(const SoftmaxRows& softmax, const Row& row) {
  const Exponentials all = SumExponentials(softmax.x, row);
  const float share = 1 / all.sum;
  row.ForEach([&](auto at) {
    auto x = Load(softmax.x, at);
    for (int i = 0; i < x.size; ++i) x[i] = expf(x[i] - all.largest) * share;
    Store(softmax.result, at, x);
  });
}

__device__ void SoftmaxGradient(const SoftmaxRows& softmax, const Row& row) {
  float own = 0;
  row.ForEach([&](auto at) {
    const auto y = Load(softmax.x, at);
    const auto dy = Load(softmax.dy, at);
    for (int i = 0; i < y.size; ++i) own += y[i] * dy[i];
  });
  const float expected = BlockSum(own);
  row.ForEach([&](auto at) {
    auto y = Load(softmax.x, at);
    const auto dy = Load(softmax.dy, at);
    for (int i = 0; i < y.size; ++i) y[i] *= dy[i] - expected;
    Store(softmax.result, at, y);
  });
}

// A tile without classes, or with all of them masked, gives minus infinity.
__device__ void LogSumExp(const SoftmaxRows& softmax, const Row& row) {
  const Exponentials all = SumExponentials(softmax.x, row);
  if (threadIdx.x != 0) return;
  Store(softmax.result, row.number,
        isfinite(all.largest) ? logf(all.sum) + all.largest : all.largest);
}

// The index of the label's logit; -1 if it is ignored, in another tile or out of range.
__device__ int64_t FindLabel(const CrossEntropyRows& loss, int64_t row) {
  const int64_t label = loss.labels[row];
  if (label < 0 || label >= loss.classes) {
    if (label != loss.ignored_label) Report(loss.fault, label);
    return -1;
  }
  const int64_t column = label - loss.first_class;
  return column >= 0 && column < loss.width ? row * (loss.width + loss.gap) + column : -1;
}

__global__ void CrossEntropy(CrossEntropyRows loss) {
  ForEachItem(loss.rows, [&](int64_t row) {
    const int64_t index = FindLabel(loss, row);
    Store(loss.result, row, index < 0 ? 0 : Load(loss.log_sums, row) - Load(loss.logits, index));
  });
}

__device__ void CrossEntropyGradient(const CrossEntropyRows& loss, const Row& row) {
  if (loss.labels[row.number] == loss.ignored_label) {
    row.ForEach([&](auto at) { Store(loss.result, at, {}); });
    return;
  }
  const int64_t labelled = FindLabel(loss, row.number);
  const float dloss = Load(loss.dlosses, row.number);
  const float log_sum = Load(loss.log_sums, row.number);
  row.ForEach([&](auto at) {
    auto x = Load(loss.logits, at);
    for (int i = 0; i < x.size; ++i) {
      x[i] = dloss * expf(x[i] - log_sum) - (labelled - at.index == i ? dloss : 0);
    }
    Store(loss.result, at, x);
  });
}

// The scale and the bias begin anew with each row, so each row must begin with a whole pack.
bool IsWide(const NormRows& norm) {
  return norm.width % kWide == 0 &&
         AreAligned(norm.x, norm.dy, norm.scale, norm.bias, norm.addend, norm.result);
}

}  // namespace

cudaError_t LaunchNorm(const NormRows& norm, cudaStream_t stream) {
  return LaunchRows(ForEachRow<NormRows, Norm>, norm, IsWide(norm), stream);
}

cudaError_t LaunchNormInputGradient(const NormRows& norm, cudaStream_t stream) {
  return LaunchRows(ForEachRow<NormRows, NormInputGradient>, norm, IsWide(norm), stream);
}

cudaError_t LaunchSoftmax(const SoftmaxRows& softmax, cudaStream_t stream) {
  return LaunchRows(ForEachRow<SoftmaxRows, Softmax>, softmax,
                    AreAligned(softmax.x, softmax.result), stream);
}

cudaError_t LaunchSoftmaxGradient(const SoftmaxRows& softmax, cudaStream_t stream) {
  return LaunchRows(ForEachRow<SoftmaxRows, SoftmaxGradient>, softmax,
                    AreAligned(softmax.x, softmax.dy, softmax.result), stream);
}

cudaError_t LaunchLogSumExp(const SoftmaxRows& softmax, cudaStream_t stream) {
  return LaunchRows(ForEachRow<SoftmaxRows, LogSumExp>, softmax, AreAligned(softmax.x), stream,
                    softmax.gap);
}

cudaError_t LaunchCrossEntropy(const CrossEntropyRows& loss, cudaStream_t stream) {
  return LaunchForItems(CrossEntropy, loss.rows, stream, loss);
}

cudaError_t LaunchCrossEntropyGradient(const CrossEntropyRows& loss, cudaStream_t stream) {
  return LaunchRows(ForEachRow<CrossEntropyRows, CrossEntropyGradient>, loss,
                    AreAligned(loss.logits, loss.result), stream, loss.gap);
}

}  // namespace pipeshard::cuda
