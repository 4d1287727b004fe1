#include "pipeshard/compiler/passes/inference.h"

#include "pipeshard/compiler/ir/rewriter.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/passes/attention.h"
#include "pipeshard/compiler/passes/autodiff.h"
#include "pipeshard/compiler/passes/liveness/dead_rows.h"
#include "pipeshard/compiler/passes/scaled_products.h"
#include "pipeshard/compiler/passes/split_batch.h"
#include "pipeshard/compiler/passes/training.h"

namespace pipeshard {

absl::StatusOr<Module> BuildInferenceStep(const Inference& inference, bool skips_dead_rows) {
  const Module& model = ModuleOf(inference.model);
  RETURN_IF_ERROR(model.status());
  if (model.tables().outputs.empty()) return InvalidArgument("the model has no output");
  if (inference.precision == Precision::kFloat8) {
    return InvalidArgument("fp8 takes its scales from earlier training steps; use bf16 to infer");
  }
  for (const StateEntry& state : model.tables().state) {
    if (state.updated < 0) continue;
    return InvalidArgument("the forward pass updates '", state.description.name(), "', which only ",
                           "a training step can; leave that out in evaluation mode, and use that");
  }
  Module module = ScaleThinFactors(PrepareAttention(Prune(WithoutDetaching(model)), {}));
  NoteIndexRanges(module);
  for (StateEntry& state : module.tables().state) {
    if (state.description.kind() == proto::State::TRAINED_WEIGHT)
      state.description.set_kind(proto::State::FIXED_WEIGHT);
  }
  for (OutputEntry& output : module.tables().outputs) {
    module.set_origin({output.name});
    output.value = Module::IdOf(CopyOf(module.Handle(output.value)));
  }
  if (!skips_dead_rows) return module;
  ASSIGN_OR_RETURN(const int64_t batch, BatchOf(module));
  return SkipDeadRows(std::move(module), batch);
}

absl::Status CheckOutputsHaveRows(const Module& split, int64_t batch) {
  for (const OutputEntry& output : split.tables().outputs) {
    const ValueInfo& value = split.value(output.value);
    if (!IsPerMicrobatch(split, output.value)) continue;
    if (value.layout.axis(0) != AxisLayout(Split{{.size = batch}}) ||
        value.type.shape[0] != batch) {
      return InvalidArgument("the first dimension of output '", output.name, "' is not the batch");
    }
  }
  return absl::OkStatus();
}

}  // namespace pipeshard
