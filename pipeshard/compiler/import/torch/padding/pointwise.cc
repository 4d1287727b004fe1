// Padding through the ops that create a tensor, or that take each element by itself.
#include "pipeshard/compiler/import/torch/padding/padded.h"

namespace pipeshard::aten {
namespace {

// Gives the bounds of an argument, a tensor or a number, in one region of the result.
using Operands = std::function<Bounds(const char* name)>;
using Formula = std::function<Bounds(const Operands&)>;

constexpr Bounds kEither = {0, 1};
constexpr Bounds kNotNegative = {0, HUGE_VAL};

Bounds Anything(const Operands& /*of*/) { return {}; }
Bounds Negated(Bounds x) { return {-x.high, -x.low}; }
Bounds Truth(bool always, bool never) { return {always ? 1.0 : 0.0, never ? 0.0 : 1.0}; }
bool IsNeverZero(Bounds x) { return x.low > 0 || x.high < 0; }
Bounds Not(Bounds x) { return Truth(x.Is(0), IsNeverZero(x)); }

// Rounding could decide a comparison of fractions the other way.
Bounds Less(Bounds a, Bounds b) {
  const auto whole = [](Bounds x) { return Bounds{std::floor(x.low), std::ceil(x.high)}; };
  return Truth(whole(a).high < whole(b).low, whole(a).low >= whole(b).high);
}
Bounds Equal(Bounds a, Bounds b) { return Not(Less(a, b)) * Not(Less(b, a)); }

Bounds Choose(Bounds condition, Bounds yes, Bounds no) {
  if (condition.Is(0)) return no;
  return IsNeverZero(condition) ? yes : yes | no;
}

// These are also ops on the bits of integers.
Bounds And(Bounds a, Bounds b) { return (a | b).IsIndexOf(2) ? a * b : Bounds{}; }
Bounds Or(Bounds a, Bounds b) { return (a | b).IsIndexOf(2) ? Not(Not(a) * Not(b)) : Bounds{}; }

PaddingRule Pointwise(Formula formula, std::function<bool(const Operands&)> is_finite = {}) {
  return [formula = std::move(formula),
          is_finite = std::move(is_finite)](const PaddedCall& call) -> MaybePadded {
    std::optional<PaddedAxes> axes = PaddedAxes();
    for (const NamedArgument& argument : call.call.arguments) {
      const Padded* tensor = call.Tensor(argument.value);
      if (tensor != nullptr && axes) axes = BroadcastAxes(*axes, tensor->axes());
    }
    if (!axes || std::ssize(*axes) != call.rank()) return std::nullopt;
    bool stays_finite = true;
    Padded result(*axes, [&](Region region) {
      const Operands of = [&](const std::string& name) {
        if (const Padded* tensor = call.Tensor(name)) return tensor->At(region, call.rank());
        if (name == "min" || name == "max")
          return Bounds::Of(call.Number(name, name == "min" ? -HUGE_VAL : HUGE_VAL));
        return Bounds::Of(call.Number(name, /*absent=*/1));  // As `alpha` is.
      };
      stays_finite &= region == 0 || !is_finite || is_finite(of);
      return formula(of);
    });
    return stays_finite ? MaybePadded(std::move(result)) : std::nullopt;
  };
}

PaddingRule Binary(Bounds (*formula)(Bounds, Bounds)) {
  return Pointwise([formula](const Operands& of) { return formula(of("self"), of("other")); });
}

bool HasWholeExponent(const Operands& of) {
  const Bounds exponent = of("exponent");
  return exponent.Is(std::round(exponent.low)) && exponent.low >= 1;
}

Bounds Power(const Operands& of) {
  return HasWholeExponent(of) && std::fmod(of("exponent").low, 2) == 0 ? kNotNegative : Bounds{};
}

Bounds Clamped(const Operands& of) {
  const Bounds x = of("self");
  return {std::min(std::max(x.low, of("min").low), of("max").low),
          std::min(std::max(x.high, of("min").high), of("max").high)};
}

MaybePadded Range(const PaddedCall& call) {
  const double start = call.Number("start");
  const double step = call.Number("step", 1);
  const auto at = [&](int64_t i) { return Bounds::Of(start + step * static_cast<double>(i)); };
  const PaddedAxis axis = call.axes.at(0);
  return Padded(call.axes, [&](Region region) {
    return region == 0 ? at(0) | at(axis.real - 1) : at(axis.real) | at(axis.padded - 1);
  });
}

PaddingRule Filled(double value) {
  return [value](const PaddedCall& call) {
    if (call.Tensor("fill_value") != nullptr) return MaybePadded();
    const Bounds all = Bounds::Of(call.Number("fill_value", call.Number("s", value)));
    return MaybePadded(
        Padded(call.call.op.ends_with("_like") ? call.Self().axes() : call.axes, all));
  };
}

PaddingRules Logic() {
  const PaddingRule negation = Pointwise([](const Operands& of) { return Not(of("self")); });
  return {
      {"lt", Binary(Less)},
      {"gt", Binary([](Bounds a, Bounds b) { return Less(b, a); })},
      {"le", Binary([](Bounds a, Bounds b) { return Not(Less(b, a)); })},
      {"ge", Binary([](Bounds a, Bounds b) { return Not(Less(a, b)); })},
      {"eq", Binary(Equal)},
      {"ne", Binary([](Bounds a, Bounds b) { return Not(Equal(a, b)); })},
      {"bitwise_and", Binary(And)},
      {"logical_and", Binary(And)},
      {"bitwise_or", Binary(Or)},
      {"logical_or", Binary(Or)},
      {"logical_not", negation},
      {"bitwise_not",
       [negation](const PaddedCall& call) {
         return call.call.results[0].dtype == DType::kBool ? negation(call) : std::nullopt;
       }},
      {"where", Pointwise([](const Operands& of) {
         return Choose(of("condition"), of("self"), of("other"));
       })},
      {"masked_fill",
       Pointwise([](const Operands& of) { return Choose(of("mask"), of("value"), of("self")); })},
  };
}

}  // namespace

PaddingRules PointwisePaddingRules() {
  PaddingRules rules = {
      {"arange", Range},
      {"add", Pointwise([](const Operands& of) { return of("self") + of("alpha") * of("other"); })},
      {"sub", Pointwise([](const Operands& of) {
         return of("self") + Negated(of("alpha") * of("other"));
       })},
      {"rsub", Pointwise([](const Operands& of) {
         return of("other") + Negated(of("alpha") * of("self"));
       })},
      {"mul", Binary([](Bounds a, Bounds b) { return a * b; })},
      {"neg", Pointwise([](const Operands& of) { return Negated(of("self")); })},
      {"div", Pointwise(Anything, [](const Operands& of) { return IsNeverZero(of("other")); })},
      {"pow",
       Pointwise(Power,
                 [](const Operands& of) { return HasWholeExponent(of) || of("self").low > 0; })},
      {"clamp", Pointwise(Clamped)},
      {"clamp_min", Pointwise(Clamped)},
      {"sigmoid", Pointwise([](const Operands&) { return kEither; })},
  };
  const auto add = [&](std::initializer_list<const char*> names, const PaddingRule& rule) {
    for (const char* name : names) rules.emplace(name, rule);
  };
  add({"abs", "relu"}, Pointwise([](const Operands&) { return kNotNegative; }));
  add({"sin", "cos", "tanh", "erf", "gelu", "silu", "mish", "softplus", "log_sigmoid", "elu",
       "leaky_relu", "hardtanh", "maximum", "minimum", "dropout"},
      Pointwise(Anything));
  add({"sqrt", "rsqrt", "log", "reciprocal"},
      Pointwise(Anything, [](const Operands& of) { return of("self").low > 0; }));
  add({"to", "_to_copy", "type_as", "clone", "lift_fresh_copy"},
      [](const PaddedCall& call) { return call.Self(); });
  add({"zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full", "scalar_tensor"},
      Filled(0));
  add({"ones", "ones_like", "new_ones"}, Filled(1));
  rules.merge(Logic());
  return rules;
}

}  // namespace pipeshard::aten
