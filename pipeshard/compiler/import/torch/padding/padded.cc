#include "pipeshard/compiler/import/torch/padding/padded.h"

namespace pipeshard::aten {

Bounds operator+(Bounds a, Bounds b) { return {a.low + b.low, a.high + b.high}; }

Bounds operator*(Bounds a, Bounds b) {
  const auto times = [](double x, double y) { return Bounds::Of(x == 0 || y == 0 ? 0 : x * y); };
  return times(a.low, b.low) | times(a.low, b.high) | times(a.high, b.low) | times(a.high, b.high);
}

Padded::Padded(PaddedAxes axes, const std::function<Bounds(Region)>& bounds_in)
    : axes_(std::move(axes)) {
  for (int axis = 0; axis < rank(); ++axis) growing_ |= axes_[axis].grows() ? Beyond(axis) : 0;
  for (Region region = growing_; region != 0; region = (region - 1) & growing_) {
    bounds_[region] = bounds_in(region);
  }
  bounds_[0] = bounds_in(0);
}

bool Padded::AllPadding(const std::function<bool(Bounds)>& holds) const {
  return std::ranges::all_of(
      bounds_, [&](const auto& entry) { return entry.first == 0 || holds(entry.second); });
}

Padded Padded::Rearranged(PaddedAxes axes, const std::vector<int>& sources) const {
  return {std::move(axes), [&](Region region) {
            Region own = 0;
            for (int axis = 0; axis < std::ssize(sources); ++axis) {
              if (sources[axis] >= 0 && (region & Beyond(axis)) != 0) own |= Beyond(sources[axis]);
            }
            return At(own);
          }};
}

std::optional<PaddedAxes> BroadcastAxes(const PaddedAxes& a, const PaddedAxes& b) {
  if (a.size() < b.size()) return BroadcastAxes(b, a);
  PaddedAxes axes = a;
  for (size_t i = 0; i < b.size(); ++i) {
    PaddedAxis& axis = axes[a.size() - b.size() + i];
    if (axis == PaddedAxis{}) axis = b[i];
    if (b[i] != axis && b[i] != PaddedAxis{}) return std::nullopt;
  }
  return axes;
}

const Argument* PaddedCall::Find(const std::string& name) const {
  const auto found = std::ranges::find(call.arguments, name, &NamedArgument::name);
  const bool is_given = found != call.arguments.end() && found->value.kind != Argument::Kind::kNone;
  return is_given ? &found->value : nullptr;
}

const Padded* PaddedCall::Tensor(const Argument& argument) const {
  if (argument.kind != Argument::Kind::kTensor) return nullptr;
  const MaybePadded& tensor = tensors.at(argument.index);
  return tensor ? &*tensor : nullptr;
}

const Padded* PaddedCall::Tensor(const std::string& name) const {
  return Find(name) == nullptr ? nullptr : Tensor(*Find(name));
}

double PaddedCall::Number(const std::string& name, double absent) const {
  const Argument* argument = Find(name);
  const bool is_number = argument != nullptr && argument->kind == Argument::Kind::kNumber;
  return is_number ? numbers.at(argument->index) : absent;
}

std::vector<int> PaddedCall::Ints(const std::string& name) const {
  const Argument* argument = Find(name);
  if (argument == nullptr) return {};
  if (argument->kind == Argument::Kind::kNumber) return {static_cast<int>(Number(name))};
  std::vector<int> ints;
  ints.reserve(argument->list.size());
  for (const Argument& each : argument->list)
    ints.push_back(static_cast<int>(numbers.at(each.index)));
  return ints;
}

int PaddedCall::Axis(const std::string& name, int rank) const {
  const auto axis = static_cast<int>(Number(name));
  return axis < 0 ? axis + std::max(rank, 1) : axis;
}

}  // namespace pipeshard::aten
