#include "pipeshard/compiler/import/torch/memory.h"

#include "pipeshard/base/status.h"
#include "pipeshard/compiler/ops.h"
#include "pipeshard/compiler/ops/custom_gradient.h"

namespace pipeshard::aten {
namespace {

Value PutThrough(absl::Span<const View> views, Value base, Value written) {
  if (views.empty() || !base.valid()) return written;
  return views[0].put(base, PutThrough(views.subspan(1), views[0].get(base), written));
}

// A write that autograd does not see leaves the gradient on its old way.
Value WithHistoryOf(Value old, Value written) {
  const Value coming = ComingGradient(written);
  return WithGradients({written}, {coming}, {old}, {coming})[0];
}

}  // namespace

TracedTensor::TracedTensor(Contents contents, DType declared, std::string owner)
    : storage_(std::make_shared<Storage>(Storage{std::move(contents), std::move(owner)})),
      declared_(declared) {}

TracedTensor TracedTensor::Viewed(View view, bool detaches) const {
  TracedTensor viewed = *this;
  viewed.views_.push_back(std::move(view));
  viewed.is_detached_ |= detaches;
  return viewed;
}

Contents TracedTensor::Peek() const {
  Contents contents = storage_->contents;
  for (const View& view : views_) {
    if (contents.value.valid()) contents.value = view.get(contents.value);
  }
  if (is_detached_) contents.flow = std::min(contents.flow, Flow::kCut);
  return contents;
}

Contents TracedTensor::Read(bool has_gradients) const {
  Contents contents = Peek();
  if (!has_gradients) contents.flow = std::min(contents.flow, Flow::kCut);
  if (contents.flow == Flow::kCut && has_gradients) {
    contents = {Detach(contents.value), Flow::kNone, std::move(contents.refusals)};
  }
  return contents;
}

absl::Status TracedTensor::Write(const Contents& written, bool has_gradients) const {
  if (!storage_->owner.empty()) {
    return InvalidArgument("it changes ", storage_->owner, " in place, which a step cannot do");
  }
  if (!std::ranges::all_of(views_, [](const View& view) { return view.put != nullptr; })) {
    return InvalidArgument("it writes to a view whose elements may overlap; clone that first");
  }
  Contents& own = storage_->contents;
  const bool is_unseen = !has_gradients || is_detached_;
  if (is_detached_ && written.flow == Flow::kGradients) {
    return InvalidArgument("it gives a detached view a gradient of its own; clone that first");
  }
  own.refusals.insert(written.refusals.begin(), written.refusals.end());
  if (!own.value.valid() || !written.value.valid()) {
    own.value = {};
  } else if (is_unseen && own.flow == Flow::kGradients) {
    own.value = WithHistoryOf(own.value, PutThrough(views_, own.value, written.value));
  } else {
    const bool joins = own.flow == Flow::kCut && written.flow == Flow::kGradients;
    own.value = PutThrough(views_, joins ? Detach(own.value) : own.value, written.value);
    own.flow = std::max(own.flow, written.flow);
  }
  return absl::OkStatus();
}

}  // namespace pipeshard::aten
