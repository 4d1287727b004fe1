// Attention whose mask is a program. The program writes the bias of one chunk of queries to the
// scratch, and any of the other paths then takes that chunk, so memory stays linear in the length.
#include <algorithm>

#include "pipeshard/base/status.h"
#include "pipeshard/plan/backends/cuda_product_scratch.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/cuda/kernels/attention/paths.h"
#include "pipeshard/runtime/cuda/kernels/families.h"

namespace pipeshard::cuda {
namespace {

using proto::View;

constexpr int kQueryDim = 2;

int FirstFreeSlot(const proto::Kernel& kernel) {
  int slot = 0;
  for (const auto* views : {&kernel.inputs(), &kernel.outputs()}) {
    for (const View& view : *views) slot = std::max(slot, view.slot() + 1);
  }
  return slot;
}

// Its steps see the front of the scratch as one more slot, and have the rest for their own.
class ChunkedKernel final : public CudaKernel {
 public:
  ChunkedKernel(std::vector<LaunchStep> steps, int slot, int64_t rest)
      : steps_(KernelOfSteps(std::move(steps))), slot_(slot), rest_(rest) {}

  absl::Status Launch(const KernelArguments& arguments) const override {
    std::vector<std::byte*> slots(arguments.slots.begin(), arguments.slots.begin() + slot_);
    slots.push_back(arguments.scratch);
    KernelArguments inner = arguments;
    inner.slots = slots;
    inner.scratch += rest_;
    return steps_->Launch(inner);
  }

 private:
  const std::unique_ptr<CudaKernel> steps_;
  const int slot_;
  const int64_t rest_;
};

class ChunkPlanner {
 public:
  ChunkPlanner(const proto::Kernel& kernel, const QueryPositions& positions, KernelContext& context)
      : kernel_(kernel),
        views_(kernel),
        positions_(positions),
        context_(context),
        parts_(LayOutCudaMask(views_)),
        slot_(FirstFreeSlot(kernel)) {}

  Prepared Plan() {
    const int64_t queries = views_.q.shape(kQueryDim);
    Interval chunk = {};
    do {
      chunk = {chunk.end, std::min(chunk.end + parts_.chunk_queries, queries)};
      ASSIGN_OR_RETURN(const View bias, WriteBias(chunk));
      RETURN_IF_ERROR(Attend(chunk, bias));
    } while (chunk.end < queries);
    for (int i = 0; i < 2 && sums_keys(); ++i)
      steps_.push_back(CopyStep(SumsOf(i), kernel_.outputs(1 + i)));
    return std::make_unique<ChunkedKernel>(std::move(steps_), slot_, parts_.rest);
  }

 private:
  bool sums_keys() const { return parts_.has_chunks && views_.is_gradient(); }

  View Own(int64_t offset, proto::ElementType type, const Shape& shape) const {
    View view = ViewOfScratch(offset, type, shape);
    view.set_slot(slot_);
    return view;
  }

  // Of dk for 0, and of dv for 1.
  View SumsOf(int i) const {
    return Own(parts_.sums[i], proto::FLOAT32, ShapeOf(kernel_.outputs(1 + i)));
  }

  absl::Status Add(Prepared prepared) {
    ASSIGN_OR_RETURN(std::shared_ptr<const CudaKernel> kernel, std::move(prepared));
    steps_.push_back(StepOfKernel(std::move(kernel)));
    return absl::OkStatus();
  }

  // The result has the shape of the chunk's scores.
  absl::StatusOr<View> WriteBias(Interval chunk) {
    Shape shape = parts_.bias_shape;
    shape[kQueryDim] = std::min(shape[kQueryDim], chunk.size());
    proto::Kernel program;
    *program.mutable_elementwise() = views_.options.mask();
    for (const View* input : views_.mask) {
      View& part = *program.add_inputs() = Narrowed(*input, kQueryDim, chunk.begin, chunk.size());
      part.mutable_shape()->Assign(shape.begin(), shape.end());
    }
    View bias = *program.add_outputs() = Own(parts_.bias, proto::FLOAT32, shape);
    const Shape scores = {views_.q.shape(0), views_.q.shape(1), chunk.size(), views_.k.shape(2)};
    if (NumElements(scores) > 0) RETURN_IF_ERROR(Add(PrepareElementwise(program, {}, context_)));
    for (int dim = 0; dim < std::ssize(scores); ++dim) {
      if (shape[dim] == 1) bias.set_strides(dim, 0);
      bias.set_shape(dim, scores[dim]);
    }
    return bias;
  }

  // The chunk's share of an operand. What must be dense, or is summed over chunks, lies in the
  // scratch, and is moved by steps before it or in `after`.
  View ShareOf(const View& whole, Interval chunk, std::vector<LaunchStep>& after) {
    if (!parts_.has_chunks || &whole == &views_.k || &whole == &views_.v) return whole;
    if (&whole == views_.dk || &whole == views_.dv) {
      const int i = &whole == views_.dk ? 0 : 1;
      const View term = Own(parts_.terms[i], whole.type(), ShapeOf(whole));
      after.push_back((chunk.begin == 0 ? CopyStep : AddStep)(term, SumsOf(i)));
      return term;
    }
    const View part = Narrowed(whole, kQueryDim, chunk.begin, chunk.size());
    if (&whole != views_.statistics && &whole != views_.dsinks) return part;
    const View dense = Own(parts_.of_queries, proto::FLOAT32, ShapeOf(part));
    if (&whole == views_.statistics && views_.is_gradient()) {
      steps_.push_back(CopyStep(part, dense));
    } else {
      after.push_back(CopyStep(dense, part));
    }
    return dense;
  }

  absl::Status Attend(Interval chunk, const View& bias) {
    proto::Kernel inner = kernel_;
    proto::Attention& options =
        *(views_.is_gradient() ? inner.mutable_attention_gradient() : inner.mutable_attention());
    options.clear_mask();
    options.clear_mask_inputs();
    inner.clear_inputs();
    inner.clear_outputs();
    std::vector<LaunchStep> after;
    for (const View& input : kernel_.inputs()) {
      if (std::ranges::count(views_.mask, &input) > 0) continue;
      *inner.add_inputs() = ShareOf(input, chunk, after);
      if (&input == &views_.v) *inner.add_inputs() = bias;
    }
    for (const View& output : kernel_.outputs())
      *inner.add_outputs() = ShareOf(output, chunk, after);
    QueryPositions positions = positions_;
    positions.skipped = chunk.begin;
    RETURN_IF_ERROR(Add(PrepareBiasedAttention(inner, positions, context_)));
    std::ranges::move(after, std::back_inserter(steps_));
    return absl::OkStatus();
  }

  const proto::Kernel& kernel_;
  const AttentionViews views_;
  const QueryPositions positions_;
  KernelContext& context_;
  const CudaMaskScratch parts_;
  const int slot_;
  std::vector<LaunchStep> steps_;
};

}  // namespace

Prepared PrepareMaskedAttention(const proto::Kernel& kernel, const QueryPositions& positions,
                                KernelContext& context) {
  return ChunkPlanner(kernel, positions, context).Plan();
}

}  // namespace pipeshard::cuda
