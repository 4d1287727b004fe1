// Attention and its gradient, for one block of queries at a time. Each pass over a block's scores
// takes a few keys through all of its steps, so that they stay in the first cache.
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

#include "pipeshard/runtime/cpu/kernels/attention/scores-inl.h"
#include "pipeshard/runtime/cpu/kernels/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {
namespace {

static_assert(kAttentionBlock % kPatchColumns == 0);
constexpr int64_t kChunkKeys = 96;
static_assert(kChunkKeys % kPatchRows == 0);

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

  // Calls `visit(block)` for all queries that a key head serves.
  template <typename Visit>
  void ForEachBlock(int64_t batch, int64_t group, const Visit& visit) {
    const int64_t members = views_.q.shape(1) / views_.k.shape(1);
    const int64_t queries = views_.q.shape(2);
    const bool heads_differ = views_.MaskVariesAlong(1);
    for (int64_t first = 0; first < queries; first += kAttentionBlock) {
      const int64_t count = std::min(queries - first, kAttentionBlock);
      has_mask_ = false;
      for (int64_t member = 0; member < members; ++member) {
        has_mask_ &= !heads_differ;
        block_ = {batch, group * members + member, first, count, KeysShownTo(first + count - 1)};
        visit(block_);
      }
    }
  }

  // Calls `visit(chunk)` for the keys that the block may see.
  template <typename Visit>
  void ForEachChunk(const Visit& visit) const {
    for (const KeyRun& run : mask_.runs()) {
      for (int64_t done = 0; done < run.keys; done += kChunkKeys) {
        visit(KeyRun{run.first + done, std::min(kChunkKeys, run.keys - done), run.row + done,
                     run.has_addends});
      }
    }
  }

  int64_t KeysShownTo(int64_t query) const {
    return views_.options.causal() ? std::min(positions_.Of(query) + 1, length_) : length_;
  }

  Scores PartOf(Matrix<float> scores, const KeyRun& chunk) const {
    return {&scores(chunk.row, 0), chunk.keys, block_.queries};
  }

  // The three products with a chunk's keys.
  void DotWithKeys(const KeyRun& chunk, int64_t width, Matrix<float> of_keys, Matrix<float> columns,
                   Matrix<float> scores) const {
    Multiply(chunk.keys, block_.queries, width, of_keys.From(chunk.first, 0), columns, false,
             scores.From(chunk.row, 0));
  }

  void SumOverKeys(const KeyRun& chunk, int64_t width, Matrix<float> scores, Matrix<float> of_keys,
                   Matrix<float> sums) const {
    Multiply(block_.queries, width, chunk.keys, scores.From(chunk.row, 0).Transposed(),
             of_keys.From(chunk.first, 0), true, sums);
  }

  void AddToKeys(const KeyRun& chunk, int64_t width, Matrix<float> scores, Matrix<float> of_queries,
                 Matrix<float> sums) const {
    Multiply(chunk.keys, width, block_.queries, scores.From(chunk.row, 0), of_queries, true,
             sums.From(chunk.first, 0));
  }

  // Finds the block's scores and their largest, and begins the sums with the sinks.
  void Score() {
    if (!std::exchange(has_mask_, true)) mask_.Find(block_, /*keeps_finite=*/false);
    LoadMatrix(block_.queries, key_width_, RowsOf(q_, block_), query_columns_.Transposed());
    Scale(key_width_, query_columns_, views_.options.scale());
    sinks_.fill(-kInfinity);
    for (int64_t query = 0; views_.sinks != nullptr && query < block_.queries; ++query)
      sinks_[query] = ElementOf<float>(*views_.sinks, arguments_, block_, query);
    ScoreChunks();
    const auto sees_only_masked_keys = [](float largest) { return largest <= kMaskedBias / 10; };
    if (mask_.left_out_finite() &&
        std::any_of(largest_.begin(), largest_.begin() + block_.queries, sees_only_masked_keys)) {
      mask_.Find(block_, /*keeps_finite=*/true);
      ScoreChunks();
    }
    sums_.fill(0);
    Exponentiate({sinks_.data(), 1, block_.queries}, largest_, sums_);
  }

  void Weigh(const KeyRun& chunk) {
    Exponentiate(PartOf(weights_, chunk), largest_, sums_);
    if (drops_out()) DrawSurvivals(chunk);
  }

  // Once all chunks are weighed. A query that sees no key gets zeros.
  float ShareOf(int64_t query) const { return sums_[query] == 0 ? 0 : 1 / sums_[query]; }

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
  QueryBlock block_;
  OfQueries sinks_ = {};  // Their scores, and afterwards their weights.
  OfQueries largest_ = {};
  OfQueries sums_ = {};

 private:
  void ScoreChunks() {
    largest_.fill(std::numeric_limits<float>::lowest());
    RaiseLargest({sinks_.data(), 1, block_.queries}, largest_);
    ForEachChunk([&](const KeyRun& chunk) HWY_ATTR {
      const Scores scores = PartOf(weights_, chunk);
      DotWithKeys(chunk, key_width_, keys_, query_columns_, weights_);
      if (is_capped()) Cap(views_.options.soft_cap(), scores, PartOf(slopes_, chunk));
      if (chunk.has_addends) AddEach(scores, PartOf(mask_.addends(), chunk));
      if (views_.options.causal()) HideLaterKeys(chunk);
      RaiseLargest(scores, largest_);
    });
  }

  void HideLaterKeys(const KeyRun& run) {
    for (int64_t key = std::max(run.first, positions_.Of(block_.first) + 1);
         key < run.first + run.keys; ++key) {
      float* const scores = &weights_(run.row + key - run.first, 0);
      const int64_t earlier = positions_.CountBefore(key) - block_.first;
      for (int64_t query = 0; query < earlier; query += kLanes) {
        const auto hidden = hn::FirstN(Floats(), std::min(kLanes, earlier - query));
        Store(hn::IfThenElse(hidden, Splat(-kInfinity), Load(scores + query)), scores + query);
      }
    }
  }

  void DrawSurvivals(const KeyRun& chunk) {
    const Scores survivals = PartOf(survivals_, chunk);
    OfQueries rates = {};
    for (int64_t query = 0; query < block_.queries; ++query) {
      const auto seed = ElementOf<int64_t>(*views_.dropout_key, arguments_, block_, query);
      const auto first = ElementOf<uint64_t>(*views_.dropout_firsts, arguments_, block_, query);
      rates[query] = ElementOf<float>(*views_.dropout_rate, arguments_, block_, query);
      for (int64_t key = 0; key < chunk.keys; ++key) {
        *survivals.At(key, query) =
            RandomUniformAt(seed, static_cast<int64_t>(first + chunk.first + key));
      }
    }
    for (int64_t query = 0; query < block_.queries; query += kLanes) {
      const Vector rate = Load(&rates[query]);
      const Vector factor = hn::Div(Splat(1), hn::Sub(Splat(1), rate));
      for (int64_t key = 0; key < chunk.keys; ++key) {
        float* const chances = survivals.At(key, query);
        Store(hn::IfThenZeroElse(hn::Lt(Load(chances), rate), factor), chances);
      }
    }
  }

  bool has_mask_ = false;  // Whether the block's has been found.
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
      ForEachBlock(batch, group, [&](const QueryBlock& block) HWY_ATTR { Attend(block); });
    });
  }

 private:
  void Attend(const QueryBlock& block) {
    Score();
    std::fill_n(result_rows_.data, block.queries * result_rows_.row_stride, 0);
    ForEachChunk([&](const KeyRun& chunk) HWY_ATTR {
      Weigh(chunk);
      if (drops_out()) ScaleEach(PartOf(weights_, chunk), PartOf(survivals_, chunk));
      SumOverKeys(chunk, value_width_, weights_, values_, result_rows_);
    });
    for (int64_t query = 0; query < block.queries; ++query)
      Scale(1, result_rows_.From(query, 0), ShareOf(query));
    StoreMatrix(block.queries, value_width_, result_rows_, RowsOf(y_, block));
    if (views_.statistics != nullptr) WriteStatistics(block);
  }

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
      const float sum = sums_[query];
      statistics[query] =
          sum == 0 ? -kInfinity : largest_[query] - LargestBias(block, query) + std::log(sum);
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
        query_sums_(workspace_.Take(kAttentionBlock, key_width_)),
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
    std::fill_n(query_sums_.data, block.queries * query_sums_.row_stride, 0);
    OfQueries dsinks = {};
    if (HasGradient(block)) dsinks = SumGradients(block);
    if (views_.dsinks != nullptr)
      std::copy_n(dsinks.begin(), block.queries, StartOfBlock(*views_.dsinks, block));
    Scale(block.queries, query_sums_, views_.options.scale());
    StoreMatrix(block.queries, key_width_, query_sums_, RowsOf(dq_, block));
  }

  // Queries of padding have none.
  bool HasGradient(const QueryBlock& block) const {
    for (int64_t query = 0; query < block.queries; ++query) {
      const float* const row = &dy_rows_(query, 0);
      if (std::any_of(row, row + value_width_, [](float x) { return x != 0; })) return true;
    }
    return false;
  }

  // Gives those of the sinks.
  OfQueries SumGradients(const QueryBlock& block) {
    Score();
    CopyMatrix(block.queries, value_width_, dy_rows_, dy_columns_.Transposed());
    LoadMatrix(block.queries, key_width_, RowsOf(q_, block), query_rows_);
    OfQueries means = {};
    ForEachChunk([&](const KeyRun& chunk) HWY_ATTR {
      Weigh(chunk);
      DotWithKeys(chunk, value_width_, values_, dy_columns_, dscores_);
      if (drops_out()) ScaleEach(PartOf(dscores_, chunk), PartOf(survivals_, chunk));
      AddProducts(PartOf(weights_, chunk), PartOf(dscores_, chunk), means);
    });
    OfQueries shares = {};
    OfQueries dsinks = {};
    for (int64_t query = 0; query < block.queries; ++query) {
      means[query] *= shares[query] = ShareOf(query);
      dsinks[query] = -sinks_[query] * shares[query] * means[query];
    }
    ForEachChunk([&](const KeyRun& chunk) HWY_ATTR {
      DifferentiateSoftmax(PartOf(weights_, chunk), PartOf(dscores_, chunk), shares, means);
      if (drops_out()) ScaleEach(PartOf(weights_, chunk), PartOf(survivals_, chunk));
      AddToKeys(chunk, value_width_, weights_, dy_rows_, value_sums_);
      if (dbias_) AddToBiasGradient(chunk);
      if (is_capped()) ScaleEach(PartOf(dscores_, chunk), PartOf(slopes_, chunk));
      AddToKeys(chunk, key_width_, dscores_, query_rows_, key_sums_);
      SumOverKeys(chunk, key_width_, dscores_, keys_, query_sums_);
    });
    return dsinks;
  }

  void AddToBiasGradient(const KeyRun& chunk) {
    const Matrix<float> sums = RowsOf(*dbias_, block_).As<float>();
    for (int64_t query = 0; query < block_.queries; ++query) {
      for (int64_t i = 0; i < chunk.keys; ++i)
        sums(query, chunk.first + i) += dscores_(chunk.row + i, query);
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
  const Matrix<float> query_rows_;
  const Matrix<float> query_sums_;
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
