// Attention and its gradient. The operands are copied so that all examples and heads form one
// strided batch, and each block of queries then takes a few products and one kernel over its rows.
#include <algorithm>

#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/backends/cuda_product_scratch.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/cuda/kernels/attention/blocked_rows.h"
#include "pipeshard/runtime/cuda/kernels/attention/paths.h"
#include "pipeshard/runtime/cuda/kernels/gemm.h"

namespace pipeshard::cuda {
namespace {

using proto::View;

static_assert(kCudaRowMultiple % kWide == 0);

View Transposed(View matrices) {
  matrices.mutable_shape()->SwapElements(1, 2);
  matrices.mutable_strides()->SwapElements(1, 2);
  return matrices;
}

BiasAxes BiasAxesOf(absl::Span<const int64_t> values) {
  return {values[0], values[1], values[2], values[3]};
}

AttentionRows RowsOfBlock(const AttentionViews& views, const CudaAttentionScratch& parts,
                          const KernelArguments& arguments) {
  const auto of_queries = [&](const View* view) -> OfQueries {
    if (view == nullptr) return {};
    return {arguments.Start(*view),
            {view->strides(0), view->strides(1), view->strides(2)},
            view->type() == proto::BFLOAT16};
  };
  const bool is_narrow = parts.type == proto::BFLOAT16;
  AttentionRows rows = {.scores = reinterpret_cast<float*>(arguments.scratch + parts.scores),
                        .weights = {arguments.scratch + parts.weights, is_narrow},
                        .soft_cap = views.options.soft_cap(),
                        .sinks = of_queries(views.sinks),
                        .dropout_key = of_queries(views.dropout_key),
                        .dropout_rate = of_queries(views.dropout_rate),
                        .dropout_firsts = of_queries(views.dropout_firsts),
                        .dsinks = static_cast<float*>(of_queries(views.dsinks).data)};
  if (views.bias != nullptr) {
    rows.bias = {arguments.Start(*views.bias), views.bias->type() == proto::BFLOAT16};
    rows.bias_strides = BiasAxesOf(views.bias->strides());
  }
  if (views.is_gradient()) {
    rows.dweights = reinterpret_cast<float*>(arguments.scratch + parts.dweights);
    rows.dscores = {arguments.scratch + parts.dscores, is_narrow};
  } else {
    rows.statistics = static_cast<float*>(of_queries(views.statistics).data);
  }
  return rows;
}

// A tensor's copy in the scratch.
struct Packed {
  View given;     // As [example,key head,position,member,width]; keys have one member.
  View copy;      // The same elements.
  View matrices;  // With the padding, as [group,position and member,width].
};

class AttentionPlanner {
 public:
  AttentionPlanner(const proto::Kernel& kernel, const QueryPositions& positions,
                   KernelContext& context)
      : kernel_(kernel),
        positions_(positions),
        context_(context),
        views_(kernel),
        scratch_(LayOutCudaAttention(kernel)),
        q_(Load(OfQueries(views_.q, scratch_.q, scratch_.type))),
        k_(Load(OfKeys(views_.k, scratch_.k, scratch_.type))),
        v_(Load(OfKeys(views_.v, scratch_.v, scratch_.type))) {}

  Prepared Plan() {
    const Packed result = OfQueries(kernel_.outputs(0), scratch_.result, proto::FLOAT32);
    RETURN_IF_ERROR(views_.is_gradient() ? Differentiate(result.matrices)
                                         : Attend(result.matrices));
    Store(result);
    return KernelOfSteps(std::move(steps_));
  }

 private:
  absl::Status Attend(const View& y) {
    for (const ScoreBlock& block : Blocks()) {
      RETURN_IF_ERROR(Score(block));
      Weigh(block);
      RETURN_IF_ERROR(Multiply(
          {Scores(block, scratch_.weights, scratch_.type), Keys(block, v_), Queries(block, y)}));
    }
    return absl::OkStatus();
  }

  absl::Status Differentiate(const View& dq) {
    const View dy = Load(OfQueries(kernel_.inputs(0), scratch_.dy, scratch_.type));
    const Packed dk = OfKeys(kernel_.outputs(1), scratch_.dk, proto::FLOAT32);
    const Packed dv = OfKeys(kernel_.outputs(2), scratch_.dv, proto::FLOAT32);
    steps_.push_back(ZeroStep(dk.matrices));
    steps_.push_back(ZeroStep(dv.matrices));
    if (views_.dbias != nullptr) steps_.push_back(ZeroStep(*views_.dbias));
    for (const ScoreBlock& block : Blocks()) {
      RETURN_IF_ERROR(Score(block));
      RETURN_IF_ERROR(Multiply({Queries(block, dy), Transposed(Keys(block, v_)),
                                Scores(block, scratch_.dweights, proto::FLOAT32)}));
      Weigh(block);
      if (HasBiasGradient()) AddToBiasGradient(block);
      const View weights = Scores(block, scratch_.weights, scratch_.type);
      const View dscores = Scores(block, scratch_.dscores, scratch_.type);
      RETURN_IF_ERROR(Multiply({.a = Transposed(weights),
                                .b = Queries(block, dy),
                                .c = Keys(block, dv.matrices),
                                .accumulate = true}));
      RETURN_IF_ERROR(Multiply({.a = Transposed(dscores),
                                .b = Queries(block, q_),
                                .c = Keys(block, dk.matrices),
                                .alpha = views_.options.scale(),
                                .accumulate = true}));
      RETURN_IF_ERROR(Multiply({.a = dscores,
                                .b = Keys(block, k_),
                                .c = Queries(block, dq),
                                .alpha = views_.options.scale()}));
    }
    Store(dk);
    Store(dv);
    return absl::OkStatus();
  }

  Packed Pack(const View& heads, int64_t members, int64_t positions, int64_t offset,
              proto::ElementType type) const {
    const int64_t key_heads = views_.k.shape(1);
    const int64_t width = RoundUp(std::max<int64_t>(heads.shape(3), 1), kCudaRowMultiple);
    Packed packed = {
        .given = heads,
        .copy = ViewOfScratch(offset, type, {heads.shape(0), key_heads, positions, members, width}),
        .matrices = ViewOfScratch(offset, type, {scratch_.groups, positions * members, width})};
    packed.copy.set_shape(2, heads.shape(2));
    packed.copy.set_shape(4, heads.shape(3));
    *packed.given.mutable_shape() = packed.copy.shape();
    const Shape strides = {heads.strides(0), heads.strides(1) * members, heads.strides(2),
                           heads.strides(1), heads.strides(3)};
    packed.given.mutable_strides()->Assign(strides.begin(), strides.end());
    return packed;
  }

  Packed OfQueries(const View& heads, int64_t offset, proto::ElementType type) const {
    return Pack(heads, scratch_.members, scratch_.queries, offset, type);
  }

  Packed OfKeys(const View& heads, int64_t offset, proto::ElementType type) const {
    return Pack(heads, 1, scratch_.keys, offset, type);
  }

  View Load(const Packed& packed) {
    if (NumElements(packed.matrices.shape()) > NumElements(packed.copy.shape())) {
      steps_.push_back(ZeroStep(packed.matrices));
    }
    steps_.push_back(CopyStep(packed.given, packed.copy));
    return packed.matrices;
  }

  void Store(const Packed& packed) { steps_.push_back(CopyStep(packed.copy, packed.given)); }

  // A causal block leaves out the keys that none of its queries sees.
  std::vector<ScoreBlock> Blocks() const {
    std::vector<ScoreBlock> blocks;
    if (scratch_.members == 0) return blocks;
    for (int64_t group = 0; group < scratch_.groups; group += scratch_.block_groups) {
      for (int64_t query = 0; query < scratch_.queries; query += kCudaAttentionQueries) {
        const int64_t end = std::min(query + kCudaAttentionQueries, scratch_.queries);
        const int64_t seen = views_.options.causal()
                                 ? RoundUp(positions_.Of(end - 1) + 1, kCudaRowMultiple)
                                 : scratch_.keys;
        blocks.push_back({.first_group = group,
                          .groups = std::min(scratch_.block_groups, scratch_.groups - group),
                          .first_query = query,
                          .queries = end - query,
                          .members = scratch_.members,
                          .keys = std::min(seen, scratch_.keys),
                          .real_keys = views_.k.shape(2),
                          .heads = views_.q.shape(1),
                          .all_queries = scratch_.queries,
                          .causal = views_.options.causal(),
                          .positions = positions_});
      }
    }
    return blocks;
  }

  static View Queries(const ScoreBlock& block, const View& matrices) {
    return Narrowed(Narrowed(matrices, 0, block.first_group, block.groups), 1,
                    block.first_query * block.members, block.queries * block.members);
  }

  static View Keys(const ScoreBlock& block, const View& matrices) {
    return Narrowed(Narrowed(matrices, 0, block.first_group, block.groups), 1, 0, block.keys);
  }

  static View Scores(const ScoreBlock& block, int64_t offset, proto::ElementType type) {
    return ViewOfScratch(offset, type, {block.groups, block.queries * block.members, block.keys});
  }

  absl::Status Multiply(Gemm gemm) {
    gemm.workspace_bytes = scratch_.workspace_bytes;
    ASSIGN_OR_RETURN(LaunchStep step, GemmStep(gemm, context_));
    steps_.push_back(std::move(step));
    return absl::OkStatus();
  }

  absl::Status Score(const ScoreBlock& block) {
    return Multiply({.a = Queries(block, q_),
                     .b = Transposed(Keys(block, k_)),
                     .c = Scores(block, scratch_.scores, proto::FLOAT32),
                     .alpha = views_.options.scale()});
  }

  // A bias that all keys share changes no weight, so its gradient stays zero.
  bool HasBiasGradient() const { return views_.dbias != nullptr && views_.dbias->shape(3) > 1; }

  void Weigh(const ScoreBlock& block) {
    steps_.emplace_back([block, kernel = shared_kernel_, parts = scratch_,
                         has_dbias = HasBiasGradient()](const KernelArguments& arguments) {
      AttentionRows rows = RowsOfBlock(AttentionViews(*kernel), parts, arguments);
      rows.block = block;
      rows.keeps_exact_dscores = has_dbias && parts.dscores != parts.dweights;
      return Check(LaunchAttentionRows(rows, arguments.stream), "attention's softmax");
    });
  }

  void AddToBiasGradient(const ScoreBlock& block) {
    steps_.emplace_back([block, dbias = kernel_.outputs(3),
                         dscores = scratch_.dweights](const KernelArguments& arguments) {
      const BiasGradient gradient = {block, reinterpret_cast<float*>(arguments.scratch + dscores),
                                     reinterpret_cast<float*>(arguments.Start(dbias)),
                                     BiasAxesOf(dbias.shape())};
      return Check(LaunchBiasGradient(gradient, arguments.stream), "the bias's gradient");
    });
  }

  const proto::Kernel& kernel_;
  // For the steps, which outlive the former.
  const std::shared_ptr<const proto::Kernel> shared_kernel_ =
      std::make_shared<proto::Kernel>(kernel_);
  const QueryPositions positions_;
  KernelContext& context_;
  const AttentionViews views_;
  CudaAttentionScratch scratch_;
  std::vector<LaunchStep> steps_;
  View q_;
  View k_;
  View v_;
};

}  // namespace

Prepared PrepareBlockedAttention(const proto::Kernel& kernel, const QueryPositions& positions,
                                 KernelContext& context) {
  return AttentionPlanner(kernel, positions, context).Plan();
}

}  // namespace pipeshard::cuda
