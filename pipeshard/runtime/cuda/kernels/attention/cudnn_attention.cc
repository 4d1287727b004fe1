// Attention on cuDNN, which finds its fused kernels by the pattern of these two graphs. They must
// keep to the forms of its manual, down to a multiplication by 1.
#include <cmath>
#include <map>
#include <tuple>

#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/backends/cuda_paths.h"
#include "pipeshard/plan/backends/cuda_scratch.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/cuda/kernels/attention/paths.h"
#include "pipeshard/runtime/cuda/kernels/cudnn/graph.h"
#include "pipeshard/runtime/cuda/kernels/launch_steps.h"

namespace pipeshard::cuda {
namespace {

// Earlier ones need a padding mask for the gradient of most lengths.
constexpr size_t kLeastCudnnVersion = 91600;
constexpr cudnnDataType_t kNarrow = CUDNN_DATA_BFLOAT16;

Shape WithLast(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

// Each has its own offsets in cuDNN's graphs, which its gradient shares.
enum class Role { kQueries, kKeys, kValues, kResult, kStatistics };

class AttentionGraph {
 public:
  AttentionGraph(const proto::Kernel& kernel, const CudnnMask& mask, int64_t taken_bytes)
      : views_(kernel),
        is_causal_(mask.causal),
        documents_(mask.documents),
        scores_shape_(WithLast(InGraph(ShapeOf(views_.q)), views_.k.shape(2))),
        rows_shape_(WithLast(scores_shape_, 1)),
        scratch_bytes_(taken_bytes),
        q_(Heads(views_.q, Role::kQueries)),
        transposed_k_(Heads(views_.k, Role::kKeys, /*transposed=*/true)),
        scale_(graph_.Scalar(views_.options.scale())) {
    if (mask.lengths) {
      queries_ = Lengths(mask.lengths->queries);
      keys_ = Lengths(mask.lengths->keys);
    }
    views_.is_gradient() ? Differentiate() : Attend();
  }

  CudnnGraph& graph() { return graph_; }
  // Of the graph's stored tensors, in their order.
  const std::vector<proto::View>& stored() const { return stored_; }
  // What those take of the scratch. cuDNN's workspace follows.
  int64_t scratch_bytes() const { return scratch_bytes_; }

 private:
  void Attend() {
    const CudnnTensor scores = HideFuture(HidePadding(Scores()));
    const CudnnTensor largest =
        graph_.Reduce(CUDNN_REDUCE_TENSOR_MAX, scores, graph_.Virtual(rows_shape_));
    const CudnnTensor terms =
        graph_.Apply(CUDNN_POINTWISE_EXP, {graph_.Apply(CUDNN_POINTWISE_SUB, {scores, largest})});
    const CudnnTensor sums =
        graph_.Reduce(CUDNN_REDUCE_TENSOR_ADD, terms, graph_.Virtual(rows_shape_));
    graph_.Apply(CUDNN_POINTWISE_ADD, {largest, graph_.Apply(CUDNN_POINTWISE_LOG, {sums})},
                 Statistics());
    const CudnnTensor weights =
        graph_.Apply(CUDNN_POINTWISE_DIV, {terms, sums}, graph_.Virtual(scores_shape_, kNarrow));
    const CudnnTensor v = Heads(views_.v, Role::kValues);
    graph_.Multiply(weights, v, Heads(*views_.y, Role::kResult),
                    {.rows = queries_, .depth = keys_});
  }

  void Differentiate() {
    const CudnnTensor dy = Heads(*views_.dy, Role::kResult);
    const CudnnTensor products =
        graph_.Apply(CUDNN_POINTWISE_MUL, {dy, Heads(*views_.y, Role::kResult)});
    const CudnnTensor sums =
        graph_.Reduce(CUDNN_REDUCE_TENSOR_ADD, products, graph_.Virtual(rows_shape_));
    const CudnnTensor means = graph_.Apply(CUDNN_POINTWISE_MUL, {sums, graph_.Scalar(1)},
                                           InScratch(1, Role::kStatistics));
    const CudnnTensor exponents = graph_.Apply(CUDNN_POINTWISE_SUB, {Scores(), Statistics()});
    const CudnnTensor weights =
        graph_.Apply(CUDNN_POINTWISE_EXP, {HideFuture(HidePadding(exponents))});
    SumOverQueries(weights, dy, *views_.dv, Role::kValues);

    const CudnnTensor dweights =
        graph_.Multiply(dy, Heads(views_.v, Role::kValues, /*transposed=*/true),
                        graph_.Virtual(scores_shape_), {.rows = queries_, .columns = keys_});
    const CudnnTensor excess = graph_.Apply(CUDNN_POINTWISE_SUB, {dweights, means});
    const CudnnTensor dscores = graph_.Apply(
        CUDNN_POINTWISE_MUL, {graph_.Apply(CUDNN_POINTWISE_MUL, {excess, weights}), scale_});
    SumOverQueries(dscores, q_, *views_.dk, Role::kKeys);

    const CudnnTensor k = graph_.Transpose(transposed_k_, CUDNN_DATA_FLOAT);
    const CudnnTensor dq = graph_.Multiply(dscores, k, InScratch(views_.q.shape(3), Role::kQueries),
                                           {.rows = queries_, .depth = keys_});
    graph_.Apply(CUDNN_POINTWISE_IDENTITY, {dq}, Heads(*views_.dq, Role::kQueries));
  }

  CudnnTensor Scores() {
    return graph_.Apply(CUDNN_POINTWISE_MUL,
                        {graph_.Multiply(q_, transposed_k_, graph_.Virtual(scores_shape_),
                                         {.rows = queries_, .columns = keys_}),
                         scale_});
  }

  CudnnTensor HidePadding(const CudnnTensor& scores) {
    if (!keys_) return scores;
    return KeepWhere(Test(CUDNN_POINTWISE_LOGICAL_AND,
                          {Test(CUDNN_POINTWISE_CMP_LT, {graph_.IndexAlong(2, scores), *queries_}),
                           Test(CUDNN_POINTWISE_CMP_LT, {graph_.IndexAlong(3, scores), *keys_})}),
                     scores);
  }

  CudnnTensor HideFuture(const CudnnTensor& scores) {
    if (!is_causal_) return scores;
    return KeepWhere(
        Test(CUDNN_POINTWISE_CMP_GE, {graph_.IndexAlong(2, scores), graph_.IndexAlong(3, scores)}),
        scores);
  }

  CudnnTensor Test(cudnnPointwiseMode_t mode, const std::vector<CudnnTensor>& operands) {
    return graph_.Apply(mode, operands, graph_.Virtual(scores_shape_, CUDNN_DATA_BOOLEAN));
  }

  CudnnTensor KeepWhere(const CudnnTensor& is_seen, const CudnnTensor& scores) {
    return graph_.Apply(CUDNN_POINTWISE_BINARY_SELECT, {scores, graph_.Scalar(-INFINITY), is_seen});
  }

  // The gradient of keys or values, summed over the query heads that share each.
  void SumOverQueries(const CudnnTensor& scores, const CudnnTensor& rows, const proto::View& target,
                      Role role) {
    const CudnnTensor transposed = graph_.Transpose(scores, kNarrow);
    const CudnnProductSizes sizes = {.rows = keys_, .depth = queries_};
    Shape of_each_head = ShapeOf(target);
    if (std::exchange(of_each_head[1], scores_shape_[1]) == scores_shape_[1]) {
      graph_.Multiply(transposed, rows, Heads(target, role), sizes);
      return;
    }
    // Of documents, cuDNN multiplies the target's offsets by the heads of a group, and takes the
    // room of float32.
    const CudnnTensor terms = graph_.Multiply(transposed, rows,
                                              documents_ ? InScratch(target.shape(3), role, kNarrow)
                                                         : graph_.Virtual(of_each_head, kNarrow),
                                              sizes);
    graph_.Reduce(CUDNN_REDUCE_TENSOR_ADD, terms, Heads(target, role));
  }

  Shape InGraph(Shape shape) const {
    if (documents_) shape[0] = documents_->count;
    return shape;
  }

  CudnnTensor Heads(const proto::View& view, Role role, bool transposed = false) {
    const Shape shape = InGraph(ShapeOf(view));
    Shape strides(view.strides().begin(), view.strides().end());
    // A dimension of size 1 may have any stride in a view, but cuDNN checks it.
    if (shape[1] == 1) strides[1] = shape[2] * strides[2];
    if (shape[0] == 1) strides[0] = std::max(shape[1] * strides[1], shape[2] * strides[2]);
    if (documents_) strides = PackedStrides(shape);
    return transposed ? Stored(view, Swapped(shape), Swapped(strides), kNarrow, role)
                      : Stored(view, shape, strides, kNarrow, role);
  }

  CudnnTensor Stored(const proto::View& view, const Shape& shape, const Shape& strides,
                     cudnnDataType_t type, Role role) {
    const CudnnDescriptor offsets = OffsetsOf(role);
    stored_.push_back(view);
    return graph_.Stored(shape, strides, type, offsets);
  }

  CudnnDescriptor OffsetsOf(Role role) {
    CudnnDescriptor& offsets = offsets_[role];
    if (offsets != nullptr || !documents_) return offsets;
    const int64_t list = role == Role::kStatistics                      ? documents_->statistics
                         : role == Role::kKeys || role == Role::kValues ? documents_->keys
                                                                        : documents_->queries;
    return offsets = List(list, documents_->count + 1, CUDNN_DATA_INT64).descriptor;
  }

  CudnnTensor Lengths(int64_t offset) { return List(offset, scores_shape_[0], CUDNN_DATA_INT32); }

  CudnnTensor List(int64_t offset, int64_t size, cudnnDataType_t type) {
    stored_.push_back(ViewOfScratch(offset, proto::FLOAT32, {size}));  // Only its address counts.
    return graph_.Stored({size, 1, 1, 1}, {1, 1, 1, 1}, type);
  }

  CudnnTensor Statistics() {
    return views_.statistics == nullptr
               ? InScratch(1, Role::kStatistics)
               : OfQueries(*views_.statistics, 1, Role::kStatistics, CUDNN_DATA_FLOAT);
  }

  CudnnTensor InScratch(int64_t width, Role role, cudnnDataType_t type = CUDNN_DATA_FLOAT) {
    const proto::View view =
        ViewOfScratch(scratch_bytes_, proto::FLOAT32, WithLast(ShapeOf(views_.q), width));
    scratch_bytes_ += RoundUp(TypeOf(view).bytes(), kCudaScratchAlignment);
    return OfQueries(view, width, role, type);
  }

  // So many numbers for each query of each head, without gaps.
  CudnnTensor OfQueries(const proto::View& view, int64_t width, Role role, cudnnDataType_t type) {
    const Shape shape = WithLast(rows_shape_, width);
    return Stored(view, shape, documents_ ? PackedStrides(shape) : DenseStrides(shape), type, role);
  }

  const AttentionViews views_;
  const bool is_causal_;
  const std::optional<CudnnDocuments> documents_;
  const Shape scores_shape_;
  const Shape rows_shape_;  // One number for each query.
  CudnnGraph graph_;
  std::vector<proto::View> stored_;
  int64_t scratch_bytes_;
  std::map<Role, CudnnDescriptor> offsets_;
  const CudnnTensor q_;
  const CudnnTensor transposed_k_;
  const CudnnTensor scale_;
  // How many each example has, if it is padded.
  std::optional<CudnnTensor> queries_;
  std::optional<CudnnTensor> keys_;
};

// cuDNN compiles a kernel for each plan, and a model's layers all need the same.
struct AttentionPlans {
  static absl::StatusOr<std::unique_ptr<AttentionPlans>> Create(KernelContext& /*context*/) {
    return std::make_unique<AttentionPlans>();
  }

  // By the kernel, whether the mask is causal, and whether it has documents.
  std::map<std::tuple<std::string, bool, bool>, absl::StatusOr<CudnnPlan>> by_problem;
};

absl::Status CheckCudnnTakes(const AttentionViews& views, int architecture) {
  if (cudnnGetVersion() < kLeastCudnnVersion)
    return absl::UnimplementedError("cuDNN is older than 9.16");
  const int64_t widest = architecture / 10 == 9 ? kMostCudnnWidth : 128;
  if (std::max(views.q.shape(3), views.v.shape(3)) > widest) {
    return absl::UnimplementedError(absl::StrCat("its heads are wider than ", widest));
  }
  if (views.statistics != nullptr && AlignmentOfView(*views.statistics) < 16) {
    return absl::UnimplementedError("its statistics are not aligned");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<LaunchStep> CudnnAttentionStep(const proto::Kernel& kernel, const CudnnMask& mask,
                                              int64_t taken_bytes, KernelContext& context) {
  RETURN_IF_ERROR(CheckCudnnTakes(AttentionViews(kernel), context.architecture()));
  ASSIGN_OR_RETURN(const CudnnHandle* cudnn, context.Shared<CudnnHandle>());
  ASSIGN_OR_RETURN(AttentionPlans * plans, context.Shared<AttentionPlans>());
  AttentionGraph described(kernel, mask, taken_bytes);
  if (described.scratch_bytes() > CudaScratchBytes(kernel))
    return absl::UnimplementedError("it needs more scratch than a plan has");
  const auto [entry, is_new] =
      plans->by_problem.try_emplace({ProblemOf(kernel), mask.causal, mask.documents.has_value()});
  if (is_new) {
    entry->second =
        std::move(described.graph())
            .Compile(cudnn->get(), CudaScratchBytes(kernel) - described.scratch_bytes());
  }
  if (!entry->second.ok()) return absl::UnimplementedError(entry->second.status().message());
  return LaunchStep([&plan = *entry->second, stored = described.stored(),
                     workspace = described.scratch_bytes()](const KernelArguments& arguments) {
    std::vector<void*> addresses;
    addresses.reserve(stored.size());
    for (const proto::View& view : stored) addresses.push_back(AddressOfView(view, arguments));
    return plan.Launch(std::move(addresses), arguments.scratch + workspace, arguments.stream);
  });
}

}  // namespace pipeshard::cuda
