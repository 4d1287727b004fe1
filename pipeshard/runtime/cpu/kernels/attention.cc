// Attention and its gradient, for one block of queries at a time. Scores are held as
// [key, query], so that each lane of a vector serves one query and softmax never crosses lanes.
#include <optional>

#include "pipeshard/base/numeric.h"
#include "pipeshard/base/shape.h"
#include "pipeshard/plan/backends/cpu_scratch.h"
#include "pipeshard/plan/kernels/attention_views.h"
#include "pipeshard/runtime/cpu/kernels/common/families.h"
#include "pipeshard/runtime/cpu/kernels/common/staging.h"
#include "pipeshard/runtime/cpu/kernels/common/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "pipeshard/runtime/cpu/kernels/attention.cc"
#include "hwy/foreach_target.h"

#include "pipeshard/runtime/cpu/kernels/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {
namespace {

static_assert(kAttentionBlock % kPatchColumns == 0);

// A view [batch, head, length, width]. Dimensions of size 1 broadcast.
class Heads {
 public:
  Heads(const proto::View& view, const KernelArguments& arguments)
      : first_(StoredStart(view, arguments, StrideOf(view, 2), StrideOf(view, 3))),
        batch_stride_(StrideOf(view, 0)),
        head_stride_(StrideOf(view, 1)) {}

  StoredMatrix operator()(int64_t batch, int64_t head) const {
    return first_.Advanced(batch * batch_stride_ + head * head_stride_);
  }

 private:
  static int64_t StrideOf(const proto::View& view, int dim) {
    return view.shape(dim) == 1 ? 0 : view.strides(dim);
  }

  StoredMatrix first_;
  int64_t batch_stride_;
  int64_t head_stride_;
};

// Hands out matrices with padded rows. No result depends on what the padding holds.
class Workspace {
 public:
  explicit Workspace(std::byte* scratch) : next_(reinterpret_cast<float*>(scratch)) {}

  Matrix<float> Take(int64_t rows, int64_t columns) {
    const Matrix<float> matrix = {next_, RoundUp(columns, kAttentionBlock)};
    next_ += rows * matrix.row_stride;
    return matrix;
  }

 private:
  float* next_;
};

// Consecutive queries of one head.
struct Block {
  int64_t batch;
  int64_t head;
  int64_t first;
  int64_t queries;
  int64_t keys;  // That the last of them sees.
};

// Turns each column of scores[keys,queries] into its softmax, or into zeros if it sees no key.
// `largests` and `sums` get each query's largest score, and the sum that it divided by.
void SoftmaxColumns(const Block& block, Matrix<float> scores, float* largests, float* sums) {
  for (int64_t query = 0; query < block.queries; query += kLanes) {
    Vector largest = Splat(std::numeric_limits<float>::lowest());
    for (int64_t key = 0; key < block.keys; ++key) {
      largest = hn::Max(largest, Load(&scores(key, query)));
    }
    Vector sum = Splat(0);
    for (int64_t first = 0; first < block.keys; first += kTermsPerFloat) {
      Vector partial = Splat(0);
      for (int64_t key = first; key < std::min(block.keys, first + kTermsPerFloat); ++key) {
        const Vector weight = Exponential(hn::Sub(Load(&scores(key, query)), largest));
        Store(weight, &scores(key, query));
        partial = hn::Add(partial, weight);
      }
      sum = hn::Add(sum, partial);
    }
    Store(largest, largests + query);
    Store(sum, sums + query);
    const Vector share = hn::IfThenZeroElse(hn::Eq(sum, Splat(0)), hn::Div(Splat(1), sum));
    for (int64_t key = 0; key < block.keys; ++key) {
      Store(hn::Mul(Load(&scores(key, query)), share), &scores(key, query));
    }
  }
}

// Turns the gradient of the weights into that of the scores.
void SoftmaxColumnsGradient(const Block& block, Matrix<float> weights, Matrix<float> gradient) {
  for (int64_t query = 0; query < block.queries; query += kLanes) {
    Vector expected = Splat(0);
    for (int64_t key = 0; key < block.keys; ++key) {
      expected = hn::MulAdd(Load(&weights(key, query)), Load(&gradient(key, query)), expected);
    }
    for (int64_t key = 0; key < block.keys; ++key) {
      const Vector excess = hn::Sub(Load(&gradient(key, query)), expected);
      Store(hn::Mul(Load(&weights(key, query)), excess), &gradient(key, query));
    }
  }
}

void HideLaterKeys(const Block& block, Matrix<float> scores) {
  for (int64_t key = block.first + 1; key < block.keys; ++key) {
    for (int64_t query = 0; query < key - block.first; query += kLanes) {
      const auto hidden = hn::FirstN(Floats(), std::min(kLanes, key - block.first - query));
      Store(hn::IfThenElse(hidden, Splat(-kInfinity), Load(&scores(key, query))),
            &scores(key, query));
    }
  }
}

void Scale(int64_t rows, Matrix<float> padded, float factor) {
  for (int64_t i = 0; i < rows * padded.row_stride; i += kLanes) {
    Store(hn::Mul(Load(padded.data + i), Splat(factor)), padded.data + i);
  }
}

// What the forward pass and the gradient share: the loops, and the weights of each block.
class Attender {
 protected:
  Attender(const AttentionViews& views, const KernelArguments& arguments)
      : query_view_(views.q),
        key_view_(views.k),
        scale_(views.options.scale()),
        causal_(views.options.causal()),
        length_(key_view_.shape(2)),
        key_width_(key_view_.shape(3)),
        value_width_(views.v.shape(3)),
        q_(query_view_, arguments),
        k_(key_view_, arguments),
        v_(views.v, arguments),
        workspace_(arguments.scratch),
        keys_(workspace_.Take(length_, key_width_)),
        values_(workspace_.Take(length_, value_width_)),
        query_columns_(workspace_.Take(key_width_, kAttentionBlock)),
        weights_(workspace_.Take(length_, kAttentionBlock)) {
    if (views.bias != nullptr) bias_.emplace(*views.bias, arguments);
  }

  // Calls `visit(batch, group)` for each key head, with its keys and values at hand.
  template <typename Visit>
  void ForEachGroup(const Visit& visit) {
    for (int64_t batch = 0; batch < key_view_.shape(0); ++batch) {
      for (int64_t group = 0; group < key_view_.shape(1); ++group) {
        LoadMatrix(length_, key_width_, k_(batch, group), keys_);
        LoadMatrix(length_, value_width_, v_(batch, group), values_);
        visit(batch, group);
      }
    }
  }

  // Calls `visit(block)` for all queries that a key head serves, with their weights at hand.
  template <typename Visit>
  void ForEachBlock(int64_t batch, int64_t group, const Visit& visit) {
    const int64_t members = query_view_.shape(1) / key_view_.shape(1);
    const int64_t queries = query_view_.shape(2);
    for (int64_t head = group * members; head < (group + 1) * members; ++head) {
      for (int64_t first = 0; first < queries; first += kAttentionBlock) {
        const int64_t end = std::min(queries, first + kAttentionBlock);
        const Block block = {batch, head, first, end - first,
                             causal_ ? std::min(end, length_) : length_};
        Weigh(block);
        visit(block);
      }
    }
  }

  static StoredMatrix RowsOf(const Heads& heads, const Block& block) {
    return heads(block.batch, block.head).From(block.first, 0);
  }

  const proto::View& query_view_;
  const proto::View& key_view_;
  const float scale_;
  const bool causal_;
  const int64_t length_;
  const int64_t key_width_;
  const int64_t value_width_;
  const Heads q_;
  const Heads k_;
  const Heads v_;
  std::optional<Heads> bias_;
  Workspace workspace_;
  const Matrix<float> keys_;
  const Matrix<float> values_;
  const Matrix<float> query_columns_;  // Scaled.
  const Matrix<float> weights_;
  std::array<float, kAttentionBlock> largest_scores_;
  std::array<float, kAttentionBlock> sums_;

 private:
  void Weigh(const Block& block) {
    LoadMatrix(block.queries, key_width_, RowsOf(q_, block), query_columns_.Transposed());
    Scale(key_width_, query_columns_, scale_);
    if (bias_) LoadMatrix(block.queries, block.keys, RowsOf(*bias_, block), weights_.Transposed());
    Multiply(block.keys, block.queries, key_width_, keys_, query_columns_, bias_.has_value(),
             weights_);
    if (causal_) HideLaterKeys(block, weights_);
    SoftmaxColumns(block, weights_, largest_scores_.data(), sums_.data());
  }
};

class Forward : Attender {
 public:
  Forward(const proto::Kernel& kernel, const KernelArguments& arguments)
      : Attender(AttentionViews(kernel), arguments),
        y_(kernel.outputs(0), arguments),
        statistics_(kernel.outputs_size() > 1 ? Start(kernel.outputs(1), arguments) : nullptr),
        result_rows_(workspace_.Take(kAttentionBlock, value_width_)) {}

  void Run() {
    ForEachGroup([&](int64_t batch, int64_t group) HWY_ATTR {
      ForEachBlock(batch, group, [&](const Block& block) HWY_ATTR {
        Multiply(block.queries, value_width_, block.keys, weights_.Transposed(), values_, false,
                 result_rows_);
        StoreMatrix(block.queries, value_width_, result_rows_, RowsOf(y_, block));
        if (statistics_ != nullptr) WriteStatistics(block);
      });
    });
  }

 private:
  // It overwrites the weights.
  void WriteStatistics(const Block& block) {
    if (bias_) LoadMatrix(block.queries, block.keys, RowsOf(*bias_, block), weights_.Transposed());
    const int64_t head = block.batch * query_view_.shape(1) + block.head;
    for (int64_t query = 0; query < block.queries; ++query) {
      const int64_t seen = causal_ ? std::min(block.keys, block.first + query + 1) : block.keys;
      float offset = bias_ ? -kInfinity : 0;
      for (int64_t key = 0; bias_ && key < seen; ++key)
        offset = std::max(offset, weights_(key, query));
      statistics_[head * query_view_.shape(2) + block.first + query] =
          sums_[query] == 0 ? -kInfinity : largest_scores_[query] - offset + std::log(sums_[query]);
    }
  }

  const Heads y_;
  float* const statistics_;
  const Matrix<float> result_rows_;
};

class Backward : Attender {
 public:
  Backward(const proto::Kernel& kernel, const KernelArguments& arguments)
      : Attender(AttentionViews(kernel), arguments),
        dy_(kernel.inputs(0), arguments),
        dq_(kernel.outputs(0), arguments),
        dk_(kernel.outputs(1), arguments),
        dv_(kernel.outputs(2), arguments),
        key_sums_(workspace_.Take(length_, key_width_)),
        value_sums_(workspace_.Take(length_, value_width_)),
        dscores_(workspace_.Take(length_, kAttentionBlock)),
        query_rows_(workspace_.Take(kAttentionBlock, key_width_)),
        dy_rows_(workspace_.Take(kAttentionBlock, value_width_)),
        dy_columns_(workspace_.Take(value_width_, kAttentionBlock)) {
    if (kernel.outputs_size() < 4) return;
    const proto::View& dbias = kernel.outputs(3);
    dbias_.emplace(dbias, arguments);
    std::fill_n(Start(dbias, arguments), NumElements(dbias.shape()), 0);
  }

  void Run() {
    ForEachGroup([&](int64_t batch, int64_t group) HWY_ATTR {
      std::fill_n(key_sums_.data, length_ * key_sums_.row_stride, 0);
      std::fill_n(value_sums_.data, length_ * value_sums_.row_stride, 0);
      ForEachBlock(batch, group, [&](const Block& block) HWY_ATTR { Differentiate(block); });
      Scale(length_, key_sums_, scale_);
      StoreMatrix(length_, key_width_, key_sums_, dk_(batch, group));
      StoreMatrix(length_, value_width_, value_sums_, dv_(batch, group));
    });
  }

 private:
  void Differentiate(const Block& block) {
    LoadMatrix(block.queries, value_width_, RowsOf(dy_, block), dy_rows_);
    CopyMatrix(block.queries, value_width_, dy_rows_, dy_columns_.Transposed());
    Multiply(block.keys, value_width_, block.queries, weights_, dy_rows_, true, value_sums_);
    Multiply(block.keys, block.queries, value_width_, values_, dy_columns_, false, dscores_);
    SoftmaxColumnsGradient(block, weights_, dscores_);
    if (dbias_) AddToBiasGradient(block);

    LoadMatrix(block.queries, key_width_, RowsOf(q_, block), query_rows_);
    Multiply(block.keys, key_width_, block.queries, dscores_, query_rows_, true, key_sums_);
    Multiply(block.queries, key_width_, block.keys, dscores_.Transposed(), keys_, false,
             query_rows_);
    Scale(block.queries, query_rows_, scale_);
    StoreMatrix(block.queries, key_width_, query_rows_, RowsOf(dq_, block));
  }

  void AddToBiasGradient(const Block& block) {
    const Matrix<float> sums = RowsOf(*dbias_, block).As<float>();
    for (int64_t query = 0; query < block.queries; ++query) {
      for (int64_t key = 0; key < block.keys; ++key) sums(query, key) += dscores_(key, query);
    }
  }

  const Heads dy_;
  const Heads dq_;
  const Heads dk_;
  const Heads dv_;
  std::optional<Heads> dbias_;
  const Matrix<float> key_sums_;
  const Matrix<float> value_sums_;
  const Matrix<float> dscores_;
  const Matrix<float> query_rows_;  // The queries, and then their gradient.
  const Matrix<float> dy_rows_;
  const Matrix<float> dy_columns_;
};

void RunAttention(const proto::Kernel& kernel, const KernelArguments& arguments) {
  Forward(kernel, arguments).Run();
}

void RunAttentionGradient(const proto::Kernel& kernel, const KernelArguments& arguments) {
  Backward(kernel, arguments).Run();
}

}  // namespace
}  // namespace pipeshard::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipeshard::cpu {

HWY_EXPORT(RunAttention);
HWY_EXPORT(RunAttentionGradient);

Prepared PrepareAttention(const proto::Kernel& kernel) {
  return Calling(PIPESHARD_BEST_VERSION(RunAttention), kernel);
}

Prepared PrepareAttentionGradient(const proto::Kernel& kernel) {
  return Calling(PIPESHARD_BEST_VERSION(RunAttentionGradient), kernel);
}

}  // namespace pipeshard::cpu
#endif
