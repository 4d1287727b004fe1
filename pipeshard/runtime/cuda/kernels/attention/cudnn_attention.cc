// Attention on cuDNN, which finds its fused kernels by the pattern of these two graphs. They must
// keep to the forms of its manual, down to a multiplication by 1.
#include <cmath>
#include <map>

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

class AttentionGraph {
 public:
  explicit AttentionGraph(const proto::Kernel& kernel)
      : views_(kernel),
        scores_shape_(WithLast(ShapeOf(views_.q), views_.k.shape(2))),
        rows_shape_(WithLast(scores_shape_, 1)),
        q_(Heads(views_.q)),
        transposed_k_(Heads(views_.k, /*transposed=*/true)),
        scale_(graph_.Scalar(views_.options.scale())) {
    views_.is_gradient() ? Differentiate() : Attend();
  }

  CudnnGraph& graph() { return graph_; }
  // Of the graph's stored tensors, in their order.
  const std::vector<proto::View>& stored() const { return stored_; }
  // What those take of the scratch. cuDNN's workspace follows.
  int64_t scratch_bytes() const { return scratch_bytes_; }

 private:
  void Attend() {
    const CudnnTensor scores = HideFuture(Scores());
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
    const CudnnTensor v = Heads(views_.v);
    graph_.Multiply(weights, v, Heads(*views_.y));
  }

  void Differentiate() {
    const CudnnTensor dy = Heads(*views_.dy);
    const CudnnTensor products = graph_.Apply(CUDNN_POINTWISE_MUL, {dy, Heads(*views_.y)});
    const CudnnTensor sums =
        graph_.Reduce(CUDNN_REDUCE_TENSOR_ADD, products, graph_.Virtual(rows_shape_));
    const CudnnTensor means =
        graph_.Apply(CUDNN_POINTWISE_MUL, {sums, graph_.Scalar(1)}, InScratch(rows_shape_));
    const CudnnTensor exponents = graph_.Apply(CUDNN_POINTWISE_SUB, {Scores(), Statistics()});
    const CudnnTensor weights = graph_.Apply(CUDNN_POINTWISE_EXP, {HideFuture(exponents)});
    SumOverQueries(weights, dy, *views_.dv);

    const CudnnTensor dweights =
        graph_.Multiply(dy, Heads(views_.v, /*transposed=*/true), graph_.Virtual(scores_shape_));
    const CudnnTensor excess = graph_.Apply(CUDNN_POINTWISE_SUB, {dweights, means});
    const CudnnTensor dscores = graph_.Apply(
        CUDNN_POINTWISE_MUL, {graph_.Apply(CUDNN_POINTWISE_MUL, {excess, weights}), scale_});
    SumOverQueries(dscores, q_, *views_.dk);

    const CudnnTensor k = graph_.Transpose(transposed_k_, CUDNN_DATA_FLOAT);
    const CudnnTensor dq = graph_.Multiply(dscores, k, InScratch(ShapeOf(views_.q)));
    graph_.Apply(CUDNN_POINTWISE_IDENTITY, {dq}, Heads(*views_.dq));
  }

  CudnnTensor Scores() {
    return graph_.Apply(
        CUDNN_POINTWISE_MUL,
        {graph_.Multiply(q_, transposed_k_, graph_.Virtual(scores_shape_)), scale_});
  }

  CudnnTensor HideFuture(const CudnnTensor& scores) {
    if (!views_.options.causal()) return scores;
    const CudnnTensor is_seen = graph_.Apply(
        CUDNN_POINTWISE_CMP_GE, {graph_.IndexAlong(2, scores), graph_.IndexAlong(3, scores)},
        graph_.Virtual(scores_shape_, CUDNN_DATA_BOOLEAN));
    return graph_.Apply(CUDNN_POINTWISE_BINARY_SELECT, {scores, graph_.Scalar(-INFINITY), is_seen});
  }

  // The gradient of keys or values, summed over the query heads that share each.
  void SumOverQueries(const CudnnTensor& scores, const CudnnTensor& rows,
                      const proto::View& target) {
    const CudnnTensor transposed = graph_.Transpose(scores, kNarrow);
    Shape of_each_head = ShapeOf(target);
    if (std::exchange(of_each_head[1], scores_shape_[1]) == scores_shape_[1]) {
      graph_.Multiply(transposed, rows, Heads(target));
      return;
    }
    const CudnnTensor terms =
        graph_.Multiply(transposed, rows, graph_.Virtual(of_each_head, kNarrow));
    graph_.Reduce(CUDNN_REDUCE_TENSOR_ADD, terms, Heads(target));
  }

  // A dimension of size 1 may have any stride in a view, but cuDNN checks it.
  CudnnTensor Heads(const proto::View& view, bool transposed = false) {
    const Shape shape = ShapeOf(view);
    Shape strides(view.strides().begin(), view.strides().end());
    if (shape[1] == 1) strides[1] = shape[2] * strides[2];
    if (shape[0] == 1) strides[0] = std::max(shape[1] * strides[1], shape[2] * strides[2]);
    stored_.push_back(view);
    return transposed ? graph_.Stored(Swapped(shape), Swapped(strides), kNarrow)
                      : graph_.Stored(shape, strides, kNarrow);
  }

  CudnnTensor Statistics() {
    return views_.statistics == nullptr ? InScratch(rows_shape_)
                                        : DenseFloats(*views_.statistics, rows_shape_);
  }

  CudnnTensor InScratch(const Shape& shape) {
    const proto::View view = ViewOfScratch(scratch_bytes_, proto::FLOAT32, shape);
    scratch_bytes_ += RoundUp(TypeOf(view).bytes(), kCudaScratchAlignment);
    return DenseFloats(view, shape);
  }

  CudnnTensor DenseFloats(const proto::View& view, const Shape& shape) {
    stored_.push_back(view);
    return graph_.Stored(shape, DenseStrides(shape), CUDNN_DATA_FLOAT);
  }

  const AttentionViews views_;
  const Shape scores_shape_;
  const Shape rows_shape_;  // One number for each query.
  CudnnGraph graph_;
  std::vector<proto::View> stored_;
  int64_t scratch_bytes_ = 0;
  const CudnnTensor q_;
  const CudnnTensor transposed_k_;
  const CudnnTensor scale_;
};

// cuDNN compiles a kernel for each plan, and a model's layers all need the same.
struct AttentionPlans {
  static absl::StatusOr<std::unique_ptr<AttentionPlans>> Create(KernelContext& /*context*/) {
    return std::make_unique<AttentionPlans>();
  }

  std::map<std::string, absl::StatusOr<CudnnPlan>> by_problem;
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

Prepared PrepareCudnnAttention(const proto::Kernel& kernel, KernelContext& context) {
  RETURN_IF_ERROR(CheckCudnnTakes(AttentionViews(kernel), context.architecture()));
  ASSIGN_OR_RETURN(const CudnnHandle* cudnn, context.Shared<CudnnHandle>());
  ASSIGN_OR_RETURN(AttentionPlans * plans, context.Shared<AttentionPlans>());
  AttentionGraph described(kernel);
  const auto [entry, is_new] = plans->by_problem.try_emplace(ProblemOf(kernel));
  if (is_new) {
    entry->second =
        std::move(described.graph())
            .Compile(cudnn->get(), CudaScratchBytes(kernel) - described.scratch_bytes());
  }
  if (!entry->second.ok()) return absl::UnimplementedError(entry->second.status().message());
  return KernelOfSteps({[&plan = *entry->second, stored = described.stored(),
                         workspace = described.scratch_bytes()](const KernelArguments& arguments) {
    std::vector<void*> addresses;
    addresses.reserve(stored.size());
    for (const proto::View& view : stored) addresses.push_back(AddressOfView(view, arguments));
    return plan.Launch(std::move(addresses), arguments.scratch + workspace, arguments.stream);
  }});
}

}  // namespace pipeshard::cuda
