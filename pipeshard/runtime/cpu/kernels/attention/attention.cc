// Attention and its gradient, for one block of queries at a time. Scores are held as
// [key, query], so that each lane of a vector serves one query and softmax never crosses lanes.
#include <optional>

#include "pipeshard/base/numeric.h"
#include "pipeshard/base/random.h"
#include "pipeshard/base/shape.h"
#include "pipeshard/plan/backends/cpu_scratch.h"
#include "pipeshard/plan/kernels/attention_views.h"
#include "pipeshard/runtime/cpu/kernels/attention/mask.h"
#include "pipeshard/runtime/cpu/kernels/common/families.h"
#include "pipeshard/runtime/cpu/kernels/common/staging.h"
#include "pipeshard/runtime/cpu/kernels/common/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "pipeshard/runtime/cpu/kernels/attention/attention.cc"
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

using OfQueries = std::array<float, kAttentionBlock>;

// The element of a view [batch, head, query] for one of a block's queries.
template <typename T>
T ElementOf(const proto::View& view, const KernelArguments& arguments, const QueryBlock& block,
            int64_t query) {
  const int64_t at = block.batch * view.strides(0) + block.head * view.strides(1) +
                     (block.first + query) * view.strides(2);
  if constexpr (std::is_same_v<T, float>) {
    if (view.type() == proto::BFLOAT16)
      return static_cast<float>(Start<BFloat16>(view, arguments)[at]);
  }
  return Start<T>(view, arguments)[at];
}

// What softmax finds for each query.
struct Normalizers {
  OfQueries sinks;  // Their scores, and afterwards their weights.
  OfQueries largest;
  OfQueries sums;
};

// Turns each column of scores[keys,queries] into its softmax, or into zeros if it sees no key.
void SoftmaxColumns(int64_t keys, int64_t queries, Matrix<float> scores, Normalizers& found) {
  for (int64_t query = 0; query < queries; query += kLanes) {
    const Vector sink = Load(&found.sinks[query]);
    Vector largest = hn::Max(sink, Splat(std::numeric_limits<float>::lowest()));
    for (int64_t key = 0; key < keys; ++key) largest = hn::Max(largest, Load(&scores(key, query)));
    const Vector sunk = Exponential(hn::Sub(sink, largest));
    Vector sum = sunk;
    for (int64_t first = 0; first < keys; first += kTermsPerFloat) {
      Vector partial = Splat(0);
      for (int64_t key = first; key < std::min(keys, first + kTermsPerFloat); ++key) {
        const Vector weight = Exponential(hn::Sub(Load(&scores(key, query)), largest));
        Store(weight, &scores(key, query));
        partial = hn::Add(partial, weight);
      }
      sum = hn::Add(sum, partial);
    }
    Store(largest, &found.largest[query]);
    Store(sum, &found.sums[query]);
    const Vector share = hn::IfThenZeroElse(hn::Eq(sum, Splat(0)), hn::Div(Splat(1), sum));
    Store(hn::Mul(sunk, share), &found.sinks[query]);
    for (int64_t key = 0; key < keys; ++key) {
      Store(hn::Mul(Load(&scores(key, query)), share), &scores(key, query));
    }
  }
}

// Turns the gradient of the weights into that of the scores, and gives each query's mean of it.
OfQueries SoftmaxColumnsGradient(int64_t keys, int64_t queries, Matrix<float> weights,
                                 Matrix<float> gradient) {
  OfQueries means = {};
  for (int64_t query = 0; query < queries; query += kLanes) {
    Vector mean = Splat(0);
    for (int64_t key = 0; key < keys; ++key) {
      mean = hn::MulAdd(Load(&weights(key, query)), Load(&gradient(key, query)), mean);
    }
    Store(mean, &means[query]);
    for (int64_t key = 0; key < keys; ++key) {
      const Vector excess = hn::Sub(Load(&gradient(key, query)), mean);
      Store(hn::Mul(Load(&weights(key, query)), excess), &gradient(key, query));
    }
  }
  return means;
}

void Scale(int64_t rows, Matrix<float> padded, float factor) {
  for (int64_t i = 0; i < rows * padded.row_stride; i += kLanes) {
    Store(hn::Mul(Load(padded.data + i), Splat(factor)), padded.data + i);
  }
}

void ScaleEach(int64_t rows, Matrix<float> scores, Matrix<float> factors) {
  for (int64_t i = 0; i < rows * kAttentionBlock; i += kLanes) {
    Store(hn::Mul(Load(scores.data + i), Load(factors.data + i)), scores.data + i);
  }
}

// `slopes` gets the derivative of each.
void Cap(int64_t rows, float cap, Matrix<float> scores, Matrix<float> slopes) {
  static const StepFunction kTanh =
      FindStepFunction(proto::FN_TANH, proto::FLOAT32, proto::FLOAT32);
  Scale(rows, scores, 1 / cap);
  auto* const bytes = reinterpret_cast<std::byte*>(scores.data);
  kTanh(bytes, bytes, bytes, bytes, rows * kAttentionBlock);
  for (int64_t i = 0; i < rows * kAttentionBlock; i += kLanes) {
    const Vector share = Load(scores.data + i);
    Store(hn::Mul(share, Splat(cap)), scores.data + i);
    Store(hn::NegMulAdd(share, share, Splat(1)), slopes.data + i);
  }
}

// What the forward pass and the gradient share: the loops, and the weights of each block.
class Attender {
 protected:
  Attender(const AttentionViews& views, const MaskProgram& mask, const QueryPositions& positions,
           const KernelArguments& arguments)
      : views_(views),
        arguments_(arguments),
        positions_(positions),
        length_(views.k.shape(2)),
        key_width_(views.k.shape(3)),
        value_width_(views.v.shape(3)),
        q_(views.q, arguments),
        k_(views.k, arguments),
        v_(views.v, arguments),
        mask_(mask, arguments),
        workspace_(arguments.scratch + mask.scratch.bytes()),
        keys_(workspace_.Take(length_, key_width_)),
        values_(workspace_.Take(length_, value_width_)),
        query_columns_(workspace_.Take(key_width_, kAttentionBlock)),
        weights_(workspace_.Take(length_, kAttentionBlock)),
        slopes_(workspace_.Take(is_capped() ? length_ : 0, kAttentionBlock)),
        survivals_(workspace_.Take(drops_out() ? length_ : 0, kAttentionBlock)) {}

  bool is_capped() const { return views_.options.soft_cap() > 0; }
  bool drops_out() const { return views_.options.has_dropout(); }

  // Calls `visit(batch, group)` for each key head, with its keys and values at hand.
  template <typename Visit>
  void ForEachGroup(const Visit& visit) {
    for (int64_t batch = 0; batch < views_.k.shape(0); ++batch) {
      for (int64_t group = 0; group < views_.k.shape(1); ++group) {
        LoadMatrix(length_, key_width_, k_(batch, group), keys_);
        LoadMatrix(length_, value_width_, v_(batch, group), values_);
        visit(batch, group);
      }
    }
  }

  // Calls `visit(block)` for all queries that a key head serves, with their weights at hand.
  template <typename Visit>
  void ForEachBlock(int64_t batch, int64_t group, const Visit& visit) {
    const int64_t members = views_.q.shape(1) / views_.k.shape(1);
    const int64_t queries = views_.q.shape(2);
    const bool heads_differ = views_.MaskVariesAlong(1);
    for (int64_t first = 0; first < queries; first += kAttentionBlock) {
      const int64_t count = std::min(queries - first, kAttentionBlock);
      for (int64_t member = 0; member < members; ++member) {
        const QueryBlock block = {batch, group * members + member, first, count,
                                  KeysShownTo(first + count - 1)};
        if (member == 0 || heads_differ) mask_.Find(block, /*keeps_finite=*/false);
        Weigh(block);
        visit(block);
      }
    }
  }

  int64_t KeysShownTo(int64_t query) const {
    return views_.options.causal() ? std::min(positions_.Of(query) + 1, length_) : length_;
  }

  // These three multiply over the keys that the block may see.
  void DotWithKeys(const QueryBlock& block, int64_t width, Matrix<float> of_keys,
                   Matrix<float> columns, Matrix<float> scores) const {
    for (const KeyRun& run : mask_.runs()) {
      Multiply(run.keys, block.queries, width, of_keys.From(run.first, 0), columns, false,
               scores.From(run.row, 0));
    }
  }

  void SumOverKeys(const QueryBlock& block, int64_t width, Matrix<float> scores,
                   Matrix<float> of_keys, Matrix<float> sums) const {
    if (mask_.runs().empty()) std::fill_n(sums.data, block.queries * sums.row_stride, 0);
    for (const KeyRun& run : mask_.runs()) {
      Multiply(block.queries, width, run.keys, scores.From(run.row, 0).Transposed(),
               of_keys.From(run.first, 0), run.row > 0, sums);
    }
  }

  void AddToKeys(const QueryBlock& block, int64_t width, Matrix<float> scores,
                 Matrix<float> of_queries, Matrix<float> sums) const {
    for (const KeyRun& run : mask_.runs()) {
      Multiply(run.keys, width, block.queries, scores.From(run.row, 0), of_queries, true,
               sums.From(run.first, 0));
    }
  }

  static StoredMatrix RowsOf(const Heads& heads, const QueryBlock& block) {
    return heads(block.batch, block.head).From(block.first, 0);
  }

  // In a dense view [batch, head, query].
  float* StartOfBlock(const proto::View& view, const QueryBlock& block) const {
    return Start(view, arguments_) + (block.batch * view.shape(1) + block.head) * view.shape(2) +
           block.first;
  }

  const AttentionViews& views_;
  const KernelArguments& arguments_;
  const QueryPositions positions_;
  const int64_t length_;
  const int64_t key_width_;
  const int64_t value_width_;
  const Heads q_;
  const Heads k_;
  const Heads v_;
  BlockMask mask_;

  Workspace workspace_;
  const Matrix<float> keys_;
  const Matrix<float> values_;
  const Matrix<float> query_columns_;  // Scaled.
  const Matrix<float> weights_;        // Before dropout.
  const Matrix<float> slopes_;
  const Matrix<float> survivals_;  // What dropout multiplies each weight by.
  Normalizers normalizers_;

 private:
  void Weigh(const QueryBlock& block) {
    LoadMatrix(block.queries, key_width_, RowsOf(q_, block), query_columns_.Transposed());
    Scale(key_width_, query_columns_, views_.options.scale());
    Normalize(block);
    const auto sees_only_masked_keys = [](float largest) { return largest <= kMaskedBias / 10; };
    if (mask_.left_out_finite() &&
        std::any_of(normalizers_.largest.begin(), normalizers_.largest.begin() + block.queries,
                    sees_only_masked_keys)) {
      mask_.Find(block, /*keeps_finite=*/true);
      Normalize(block);
    }
    if (drops_out()) DrawSurvivals(block);
  }

  void Normalize(const QueryBlock& block) {
    DotWithKeys(block, key_width_, keys_, query_columns_, weights_);
    if (is_capped()) Cap(mask_.rows(), views_.options.soft_cap(), weights_, slopes_);
    for (const KeyRun& run : mask_.runs()) {
      if (run.has_addends) AddMask(run);
      if (views_.options.causal()) HideLaterKeys(block, run);
    }
    normalizers_.sinks.fill(-kInfinity);
    for (int64_t query = 0; views_.sinks != nullptr && query < block.queries; ++query)
      normalizers_.sinks[query] = ElementOf<float>(*views_.sinks, arguments_, block, query);
    SoftmaxColumns(mask_.rows(), block.queries, weights_, normalizers_);
  }

  void AddMask(const KeyRun& run) {
    const int64_t end = (run.row + run.keys) * kAttentionBlock;
    for (int64_t i = run.row * kAttentionBlock; i < end; i += kLanes) {
      Store(hn::Add(Load(weights_.data + i), Load(mask_.addends().data + i)), weights_.data + i);
    }
  }

  void HideLaterKeys(const QueryBlock& block, const KeyRun& run) {
    for (int64_t key = std::max(run.first, positions_.Of(block.first) + 1);
         key < run.first + run.keys; ++key) {
      float* const scores = &weights_(run.row + key - run.first, 0);
      const int64_t earlier = positions_.CountBefore(key) - block.first;
      for (int64_t query = 0; query < earlier; query += kLanes) {
        const auto hidden = hn::FirstN(Floats(), std::min(kLanes, earlier - query));
        Store(hn::IfThenElse(hidden, Splat(-kInfinity), Load(scores + query)), scores + query);
      }
    }
  }

  void DrawSurvivals(const QueryBlock& block) {
    for (int64_t query = 0; query < block.queries; ++query) {
      const auto seed = ElementOf<int64_t>(*views_.dropout_key, arguments_, block, query);
      const auto first = ElementOf<uint64_t>(*views_.dropout_firsts, arguments_, block, query);
      const auto rate = ElementOf<float>(*views_.dropout_rate, arguments_, block, query);
      const std::array<float, 2> outcomes = {1 / (1 - rate), 0};
      for (const KeyRun& run : mask_.runs()) {
        for (int64_t i = 0; i < run.keys; ++i) {
          const auto index = static_cast<int64_t>(first + run.first + i);
          survivals_(run.row + i, query) = outcomes[RandomUniformAt(seed, index) < rate ? 1 : 0];
        }
      }
    }
  }
};

class Forward : Attender {
 public:
  Forward(const AttentionViews& views, const MaskProgram& mask, const QueryPositions& positions,
          const KernelArguments& arguments)
      : Attender(views, mask, positions, arguments),
        y_(*views.y, arguments),
        result_rows_(workspace_.Take(kAttentionBlock, value_width_)) {}

  void Run() {
    ForEachGroup([&](int64_t batch, int64_t group) HWY_ATTR {
      ForEachBlock(batch, group, [&](const QueryBlock& block) HWY_ATTR {
        if (drops_out()) ScaleEach(mask_.rows(), weights_, survivals_);
        SumOverKeys(block, value_width_, weights_, values_, result_rows_);
        StoreMatrix(block.queries, value_width_, result_rows_, RowsOf(y_, block));
        if (views_.statistics != nullptr) WriteStatistics(block);
      });
    });
  }

 private:
  float LargestBias(const QueryBlock& block, int64_t query) const {
    float largest = -kInfinity;
    for (const KeyRun& run : mask_.runs()) {
      const int64_t seen = std::min(run.keys, KeysShownTo(block.first + query) - run.first);
      if (!run.has_addends && seen > 0) largest = std::max(largest, 0.0F);
      for (int64_t i = 0; run.has_addends && i < seen; ++i)
        largest = std::max(largest, mask_.addends()(run.row + i, query));
    }
    return largest;
  }

  void WriteStatistics(const QueryBlock& block) {
    float* const statistics = StartOfBlock(*views_.statistics, block);
    for (int64_t query = 0; query < block.queries; ++query) {
      const float sum = normalizers_.sums[query];
      statistics[query] =
          sum == 0 ? -kInfinity
                   : normalizers_.largest[query] - LargestBias(block, query) + std::log(sum);
    }
  }

  const Heads y_;
  const Matrix<float> result_rows_;
};

class Backward : Attender {
 public:
  Backward(const AttentionViews& views, const MaskProgram& mask, const QueryPositions& positions,
           const KernelArguments& arguments)
      : Attender(views, mask, positions, arguments),
        dy_(*views.dy, arguments),
        dq_(*views.dq, arguments),
        dk_(*views.dk, arguments),
        dv_(*views.dv, arguments),
        key_sums_(workspace_.Take(length_, key_width_)),
        value_sums_(workspace_.Take(length_, value_width_)),
        dscores_(workspace_.Take(length_, kAttentionBlock)),
        query_rows_(workspace_.Take(kAttentionBlock, key_width_)),
        dy_rows_(workspace_.Take(kAttentionBlock, value_width_)),
        dy_columns_(workspace_.Take(value_width_, kAttentionBlock)) {
    if (views.dbias == nullptr) return;
    dbias_.emplace(*views.dbias, arguments);
    std::fill_n(Start(*views.dbias, arguments), NumElements(views.dbias->shape()), 0);
  }

  void Run() {
    ForEachGroup([&](int64_t batch, int64_t group) HWY_ATTR {
      std::fill_n(key_sums_.data, length_ * key_sums_.row_stride, 0);
      std::fill_n(value_sums_.data, length_ * value_sums_.row_stride, 0);
      ForEachBlock(batch, group, [&](const QueryBlock& block) HWY_ATTR { Differentiate(block); });
      Scale(length_, key_sums_, views_.options.scale());
      StoreMatrix(length_, key_width_, key_sums_, dk_(batch, group));
      StoreMatrix(length_, value_width_, value_sums_, dv_(batch, group));
    });
  }

 private:
  void Differentiate(const QueryBlock& block) {
    LoadMatrix(block.queries, value_width_, RowsOf(dy_, block), dy_rows_);
    CopyMatrix(block.queries, value_width_, dy_rows_, dy_columns_.Transposed());
    DotWithKeys(block, value_width_, values_, dy_columns_, dscores_);
    if (drops_out()) ScaleEach(mask_.rows(), dscores_, survivals_);
    const OfQueries means = SoftmaxColumnsGradient(mask_.rows(), block.queries, weights_, dscores_);
    if (drops_out()) ScaleEach(mask_.rows(), weights_, survivals_);
    AddToKeys(block, value_width_, weights_, dy_rows_, value_sums_);
    for (int64_t query = 0; views_.dsinks != nullptr && query < block.queries; ++query)
      StartOfBlock(*views_.dsinks, block)[query] = -normalizers_.sinks[query] * means[query];
    if (dbias_) AddToBiasGradient(block);
    if (is_capped()) ScaleEach(mask_.rows(), dscores_, slopes_);

    LoadMatrix(block.queries, key_width_, RowsOf(q_, block), query_rows_);
    AddToKeys(block, key_width_, dscores_, query_rows_, key_sums_);
    SumOverKeys(block, key_width_, dscores_, keys_, query_rows_);
    Scale(block.queries, query_rows_, views_.options.scale());
    StoreMatrix(block.queries, key_width_, query_rows_, RowsOf(dq_, block));
  }

  void AddToBiasGradient(const QueryBlock& block) {
    const Matrix<float> sums = RowsOf(*dbias_, block).As<float>();
    for (int64_t query = 0; query < block.queries; ++query) {
      for (const KeyRun& run : mask_.runs()) {
        for (int64_t i = 0; i < run.keys; ++i)
          sums(query, run.first + i) += dscores_(run.row + i, query);
      }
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

void RunAttention(const AttentionViews& views, const MaskProgram& mask,
                  const QueryPositions& positions, const KernelArguments& arguments) {
  if (views.is_gradient()) return Backward(views, mask, positions, arguments).Run();
  Forward(views, mask, positions, arguments).Run();
}

}  // namespace
}  // namespace pipeshard::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipeshard::cpu {

HWY_EXPORT(RunAttention);

Prepared PrepareAttention(const proto::Kernel& kernel, const MeshPlace& place) {
  const AttentionViews views(kernel);
  return Calling(
      [run = PIPESHARD_BEST_VERSION(RunAttention), mask = MaskProgram(views),
       positions = views.PositionsAt(place)](const proto::Kernel& description,
                                             const KernelArguments& arguments) {
        run(AttentionViews(description), mask, positions, arguments);
      },
      kernel);
}

}  // namespace pipeshard::cpu
#endif
