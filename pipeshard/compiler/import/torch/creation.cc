// Ops that make a tensor from numbers.

#include "pipeshard/compiler/import/torch/translation.h"
#include "pipeshard/compiler/ops/random.h"

namespace pipeshard::aten {
namespace {

Translator Filled(double value) {
  return [=](Translation& call) {
    call.Ignore("self");
    call.Ignore("stride");
    return Scalar(call.module(), call.dtype(), value);
  };
}

Translator FilledWith(const char* name) {
  return [=](Translation& call) {
    call.Ignore("self");
    return call.As(name, call.dtype());
  };
}

Value TranslateRange(Translation& call) {
  call.Ignore("end");
  const Value positions = Cast(Iota(call.module(), call.shape()), call.dtype());
  const double step = call.Number("step", 1);
  return positions * step + call.Number("start");
}

Value TranslateUniform(Translation& call) {
  call.Ignore("self");
  const double low = call.Number("from");
  return UniformNoise(call.module(), call.shape()) * (call.Number("to", 1) - low) + low;
}

Value TranslateNormal(Translation& call) {
  call.Ignore("self");
  const Value noise = NormalNoise(call.module(), call.shape());
  if (!call.Has("std")) return noise;
  const Value deviation = Detach(call.As("std", DType::kFloat32));
  return noise * deviation + Detach(call.As("mean", DType::kFloat32));
}

Value TranslateBernoulli(Translation& call) {
  call.Ignore("self");
  const Value chance = call.As(call.Has("p") ? "p" : "self", DType::kFloat32);
  return Less(UniformNoise(call.module(), call.shape()), chance);
}

Value TranslatePermutation(Translation& call) {
  const Value noise = UniformNoise(call.module(), call.shape());
  return SortedPlaces(noise, 0, call.Int("n"), /*descending=*/false);
}

}  // namespace

OpTable CreationOps() {
  OpTable ops = {{"arange", TranslateRange},
                 {"scalar_tensor", FilledWith("s")},
                 {"bernoulli", TranslateBernoulli},
                 {"randperm", TranslatePermutation}};
  const auto add = [&](std::initializer_list<const char*> names, const Translator& translate) {
    for (const char* name : names) ops.emplace(name, translate);
  };
  add({"zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty",
       "empty_strided"},
      Filled(0));
  add({"ones", "ones_like", "new_ones"}, Filled(1));
  add({"full", "full_like", "new_full"}, FilledWith("fill_value"));
  add({"rand", "rand_like", "uniform"}, TranslateUniform);
  add({"randn", "randn_like", "normal"}, TranslateNormal);
  return ops;
}

}  // namespace pipeshard::aten
