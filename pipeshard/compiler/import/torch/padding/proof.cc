// Follows every tensor through both runs, with the bounds of its real elements and of its padding.
// A call without a rule is harmless only if nothing about it differs between the runs.
#include "pipeshard/compiler/import/torch/padding/proof.h"

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/import/torch/padding/padded.h"

namespace pipeshard::aten {
namespace {

using Fills = std::map<std::string, double>;

constexpr size_t kMostTrials = 128;
constexpr size_t kMostAxes = 16;

const PaddingRule* RuleFor(const std::string& op) {
  static const PaddingRules* const rules = [] {
    auto* all = new PaddingRules(PointwisePaddingRules());
    all->merge(MovementPaddingRules());
    all->merge(LayerPaddingRules());
    return all;
  }();
  return rules->contains(op) ? &rules->at(op) : nullptr;
}

// What is left of bounds once the values have that type.
Bounds InType(Bounds bounds, DType dtype) {
  if (dtype == DType::kBool) {
    return {bounds.low > 0 || bounds.high < 0 ? 1.0 : 0.0, bounds.Is(0) ? 0.0 : 1.0};
  }
  if (dtype == DType::kFloat32 || dtype == DType::kFloat64) return bounds;
  const Bounds whole = {std::floor(bounds.low), std::ceil(bounds.high)};
  const bool is_wide = dtype == DType::kInt64 || dtype == DType::kInt32;
  const bool fits = is_wide ? std::max(-whole.low, whole.high) < 0x1p31 : whole.IsIndexOf(128);
  return fits ? whole : Bounds{};
}

bool AnyGrows(const PaddedAxes& axes) { return std::ranges::any_of(axes, &PaddedAxis::grows); }

class Proof {
 public:
  Proof(const Program& program, const std::vector<double>& numbers,
        const std::vector<double>& padded_numbers)
      : program_(program), numbers_(numbers), padded_numbers_(padded_numbers) {}

  std::vector<std::string> GrowingInputs() const {
    std::vector<std::string> names;
    for (const Call& call : program_.calls) {
      if (call.op == "input" && AnyGrows(AxesOf(call.results.at(0)))) names.push_back(NameOf(call));
    }
    return names;
  }

  // Zero, and the values that the program treats apart, such as a loss's ignored label.
  std::vector<double> Candidates() const {
    std::vector<double> values = {0};
    for (const Call& call : program_.calls) {
      for (const auto& [name, value, is_default] : call.arguments) {
        const bool is_compared = (call.op == "eq" || call.op == "ne") && name == "other";
        if (value.kind != Argument::Kind::kNumber || (!is_compared && name != "ignore_index"))
          continue;
        const double number = numbers_.at(value.index);
        const bool is_whole = std::isfinite(number) && number == std::round(number);
        if (is_whole && std::ranges::count(values, number) == 0) values.push_back(number);
      }
    }
    return values;
  }

  bool Holds(const Fills& fills) {
    tensors_.clear();
    types_.clear();
    storages_.clear();
    for (const Call& call : program_.calls) {
      for (const Result& result : call.results) Add(call, result, Follow(call, result, fills));
    }
    return std::ranges::all_of(program_.outputs, [&](const auto& output) {
      const MaybePadded& tensor = tensors_.at(output.second);
      return tensor && tensor->growing() == 0;
    });
  }

 private:
  // Of a call's arguments, between the runs.
  enum class Difference { kNone, kSizes, kValues };

  static std::string NameOf(const Call& source) { return source.arguments.at(0).value.text; }

  PaddedAxes AxesOf(const Result& result) const {
    PaddedAxes axes;
    for (const int size : result.sizes) {
      axes.push_back(
          {SaturateToInt64(numbers_.at(size)), SaturateToInt64(padded_numbers_.at(size))});
    }
    return axes;
  }

  // An infinity could turn padding into NaN, which no zero gradient would cancel.
  Difference DifferenceIn(const std::string& name, const Argument& argument) const {
    using enum Difference;
    Difference most = kNone;
    if (argument.kind == Argument::Kind::kTensor) {
      const MaybePadded& tensor = tensors_.at(argument.index);
      if (!tensor) return kValues;
      return tensor->growing() != 0 ? kSizes : kNone;
    }
    if (argument.kind == Argument::Kind::kNumber) {
      const double number = numbers_.at(argument.index);
      if (!std::isfinite(number)) return kValues;
      if (number == padded_numbers_.at(argument.index)) return kNone;
      return name == "size" || name == "sizes" || name == "shape" || name == "end" ? kSizes
                                                                                   : kValues;
    }
    for (const Argument& each : argument.list) most = std::max(most, DifferenceIn(name, each));
    return most;
  }

  MaybePadded Source(const Call& call, const Result& result, const Fills& fills) const {
    if (call.op == "state") return Padded(AxesOf(result));
    if (call.op == "input") {
      const Bounds fill = Bounds::Of(fills.contains(NameOf(call)) ? fills.at(NameOf(call)) : 0);
      if (!InType(fill, result.dtype).Is(fill.low)) return std::nullopt;
      return Padded(AxesOf(result), [&](Region region) { return region == 0 ? Bounds{} : fill; });
    }
    const Tensor values = program_.constants.at(NameOf(call)).As(DType::kFloat64);
    Bounds all = {HUGE_VAL, -HUGE_VAL};
    for (const double value : values.elements<double>()) {
      if (!std::isfinite(value)) return std::nullopt;
      all = all | Bounds::Of(value);
    }
    return Padded(AxesOf(result), all);
  }

  MaybePadded Follow(const Call& call, const Result& result, const Fills& fills) const {
    const PaddedAxes axes = AxesOf(result);
    const auto is_odd = [](const PaddedAxis& axis) {
      return axis.real < 1 || axis.padded < axis.real;
    };
    if (!call.refusal.empty() || axes.size() > kMostAxes || std::ranges::any_of(axes, is_odd)) {
      return std::nullopt;
    }
    if (call.op == "input" || call.op == "state" || call.op == "constant") {
      return Source(call, result, fills);
    }
    Difference difference = AnyGrows(axes) ? Difference::kSizes : Difference::kNone;
    for (const NamedArgument& argument : call.arguments) {
      difference = std::max(difference, DifferenceIn(argument.name, argument.value));
    }
    if (difference == Difference::kValues) return std::nullopt;
    if (const PaddingRule* rule = RuleFor(call.op)) {
      MaybePadded made = (*rule)({call, numbers_, padded_numbers_, tensors_, types_, axes});
      const auto has_sizes = [](const PaddedAxis& own, const PaddedAxis& wanted) {
        return own.outer * own.real * own.inner == wanted.real && own.size() == wanted.padded;
      };
      if (made && std::ranges::equal(made->axes(), axes, has_sizes)) return made;
    }
    return difference == Difference::kNone ? MaybePadded(Padded(axes)) : std::nullopt;
  }

  void Add(const Call& call, const Result& result, MaybePadded made) {
    if (made) {
      made = Padded(made->axes(),
                    [&](Region region) { return InType(made->At(region), result.dtype); });
    }
    const bool is_shared = (call.writes || call.aliases) && !call.arguments.empty() &&
                           call.arguments[0].value.kind == Argument::Kind::kTensor;
    const size_t storage =
        is_shared ? storages_.at(call.arguments[0].value.index) : storages_.size();
    if (call.writes) Overwrite(storage, /*is_same=*/made && made->growing() == 0);
    storages_.push_back(storage);
    types_.push_back(result.dtype);
    tensors_.push_back(std::move(made));
  }

  // Little is known any more of the other tensors in that memory.
  void Overwrite(size_t storage, bool is_same) {
    for (size_t i = 0; i < tensors_.size(); ++i) {
      MaybePadded& tensor = tensors_[i];
      if (storages_[i] != storage || !tensor) continue;
      tensor =
          is_same && tensor->growing() == 0 ? MaybePadded(Padded(tensor->axes())) : std::nullopt;
    }
  }

  const Program& program_;
  const std::vector<double>& numbers_;
  const std::vector<double>& padded_numbers_;
  std::vector<MaybePadded> tensors_;
  std::vector<DType> types_;
  std::vector<size_t> storages_;
};

}  // namespace

std::optional<Fills> FindHarmlessFills(const Program& program, const std::vector<double>& numbers,
                                       const std::vector<double>& padded_numbers) {
  Proof proof(program, numbers, padded_numbers);
  const std::vector<std::string> inputs = proof.GrowingInputs();
  const std::vector<double> candidates = proof.Candidates();
  for (size_t trial = 0; trial < kMostTrials; ++trial) {
    Fills fills;
    size_t digits = trial;
    for (auto input = inputs.rbegin(); input != inputs.rend(); ++input) {  // Labels come last.
      fills[*input] = candidates[digits % candidates.size()];
      digits /= candidates.size();
    }
    if (digits != 0) break;
    if (proof.Holds(fills)) return fills;
  }
  return std::nullopt;
}

}  // namespace pipeshard::aten
