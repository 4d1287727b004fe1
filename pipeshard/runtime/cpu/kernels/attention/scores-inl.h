// Passes over attention's scores, which are held as [key, query], so that each lane of a vector
// serves one query and softmax never crosses lanes. Highway compiles this once for each target.
#if defined(PIPESHARD_SCORES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PIPESHARD_SCORES_INL_H
#undef PIPESHARD_SCORES_INL_H
#else
#define PIPESHARD_SCORES_INL_H
#endif

#include "pipeshard/plan/backends/cpu_scratch.h"
#include "pipeshard/runtime/cpu/kernels/common/matrix.h"
#include "pipeshard/runtime/cpu/kernels/common/vector-inl.h"
#include "pipeshard/runtime/cpu/kernels/step_functions.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {

using OfQueries = std::array<float, kAttentionBlock>;

// Some keys' numbers for a block of queries. The lanes past those may hold anything.
struct Scores {
  float* At(int64_t key, int64_t query) const { return data + key * kAttentionBlock + query; }
  Matrix<float> AsMatrix() const { return {data, kAttentionBlock}; }

  float* data;
  int64_t keys;
  int64_t queries;
};

inline void RaiseLargest(const Scores& scores, OfQueries& largest) {
  for (int64_t query = 0; query < scores.queries; query += kLanes) {
    Vector most = Load(&largest[query]);
#pragma GCC unroll 4
    for (int64_t key = 0; key < scores.keys; ++key)
      most = hn::Max(most, Load(scores.At(key, query)));
    Store(most, &largest[query]);
  }
}

// Turns scores into weights that are not yet divided by their sums.
inline void Exponentiate(Scores scores, const OfQueries& largest, OfQueries& sums) {
  for (int64_t query = 0; query < scores.queries; query += kLanes) {
    const Vector most = Load(&largest[query]);
    Vector sum = Splat(0);
#pragma GCC unroll 4
    for (int64_t key = 0; key < scores.keys; ++key) {
      const Vector weight = BoundedExponential(hn::Sub(Load(scores.At(key, query)), most));
      Store(weight, scores.At(key, query));
      sum = hn::Add(sum, weight);
    }
    Store(hn::Add(sum, Load(&sums[query])), &sums[query]);
  }
}

inline void AddProducts(const Scores& a, const Scores& b, OfQueries& sums) {
  for (int64_t query = 0; query < a.queries; query += kLanes) {
    Vector sum = Splat(0);
#pragma GCC unroll 4
    for (int64_t key = 0; key < a.keys; ++key)
      sum = hn::MulAdd(Load(a.At(key, query)), Load(b.At(key, query)), sum);
    Store(hn::Add(sum, Load(&sums[query])), &sums[query]);
  }
}

// Multiplies the weights by their shares, and turns their gradient into that of the scores.
inline void DifferentiateSoftmax(Scores weights, Scores gradient, const OfQueries& shares,
                                 const OfQueries& means) {
  for (int64_t query = 0; query < weights.queries; query += kLanes) {
    const Vector share = Load(&shares[query]);
    const Vector mean = Load(&means[query]);
#pragma GCC unroll 2
    for (int64_t key = 0; key < weights.keys; ++key) {
      const Vector weight = hn::Mul(Load(weights.At(key, query)), share);
      Store(weight, weights.At(key, query));
      Store(hn::Mul(weight, hn::Sub(Load(gradient.At(key, query)), mean)), gradient.At(key, query));
    }
  }
}

inline void Scale(int64_t rows, Matrix<float> padded, float factor) {
  for (int64_t i = 0; i < rows * padded.row_stride; i += kLanes) {
    Store(hn::Mul(Load(padded.data + i), Splat(factor)), padded.data + i);
  }
}

inline void ScaleEach(Scores scores, Scores factors) {
  for (int64_t i = 0; i < scores.keys * kAttentionBlock; i += kLanes) {
    Store(hn::Mul(Load(scores.data + i), Load(factors.data + i)), scores.data + i);
  }
}

inline void AddEach(Scores scores, Scores terms) {
  for (int64_t i = 0; i < scores.keys * kAttentionBlock; i += kLanes) {
    Store(hn::Add(Load(scores.data + i), Load(terms.data + i)), scores.data + i);
  }
}

// `slopes` gets the derivative of each.
inline void Cap(float cap, Scores scores, Scores slopes) {
  static const StepFunction kTanh =
      FindStepFunction(proto::FN_TANH, proto::FLOAT32, proto::FLOAT32);
  Scale(scores.keys, scores.AsMatrix(), 1 / cap);
  auto* const bytes = reinterpret_cast<std::byte*>(scores.data);
  kTanh(bytes, bytes, bytes, bytes, scores.keys * kAttentionBlock);
  for (int64_t i = 0; i < scores.keys * kAttentionBlock; i += kLanes) {
    const Vector share = Load(scores.data + i);
    Store(hn::Mul(share, Splat(cap)), scores.data + i);
    Store(hn::NegMulAdd(share, share, Splat(1)), slopes.data + i);
  }
}

}  // namespace pipeshard::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
