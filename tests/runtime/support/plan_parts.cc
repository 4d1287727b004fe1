// The free functions of plan_builder.h.
#include <array>

#include "pipeshard/plan/kernels/float_views.h"
#include "tests/runtime/support/plan_builder.h"

namespace pipeshard {
namespace {

// The latest step is the kernel's result.
proto::Elementwise::Step& AddStep(proto::Kernel& kernel, proto::Function function,
                                  proto::ElementType type, const std::vector<int>& operands) {
  proto::Elementwise& program = *kernel.mutable_elementwise();
  program.clear_results();
  program.add_results(kernel.inputs_size() + program.steps_size());
  proto::Elementwise::Step& step = *program.add_steps();
  step.set_function(function);
  step.set_type(type);
  for (const int operand : operands) step.add_operands(operand);
  return step;
}

}  // namespace

PlanBuilder InterleavedPlan(int microbatches, int64_t floats) {
  using enum PlanBuilder::Buffer;
  constexpr int kStages = 4;
  struct Buffers {
    int input, saved, output_gradient, gradient;
  };
  PlanBuilder plan({1, 1}, {{0}, {1}}, floats);
  std::vector<std::array<Buffers, kStages>> buffers(microbatches);
  for (const int mesh : {0, 1}) {
    plan.message().add_stages()->set_mesh(mesh);
    plan.Add(mesh, kState, kState, kFirst);
  }
  for (int microbatch = 0; microbatch < microbatches; ++microbatch) {
    for (int stage = 0; stage < kStages; ++stage) {
      const int mesh = stage % 2;
      const auto add = [&] { return plan.AddBuffer(mesh, proto::Buffer::ACTIVATION); };
      const Buffers own = buffers[microbatch][stage] = {add(), add(), add(), add()};
      plan.SetPass({{"forward", stage, microbatch}});
      if (stage == 0) plan.Count(mesh, own.input, int64_t{10} * microbatch);
      if (stage > 0) plan.Transfer(1 - mesh, buffers[microbatch][stage - 1].saved, mesh, own.input);
      plan.Add(mesh, own.input, own.input, own.saved);
    }
  }
  for (int microbatch = 0; microbatch < microbatches; ++microbatch) {
    for (int stage = kStages - 1; stage >= 0; --stage) {
      const int mesh = stage % 2;
      const bool is_last = stage == kStages - 1;
      const Buffers& own = buffers[microbatch][stage];
      plan.SetPass({{"backward", stage, microbatch}});
      if (!is_last) {
        plan.Transfer(1 - mesh, buffers[microbatch][stage + 1].gradient, mesh, own.output_gradient);
      }
      plan.Add(mesh, is_last ? own.saved : own.output_gradient, own.saved, own.gradient);
      plan.SetPass({{"weight gradient", stage, microbatch}});
      for (const int term : {own.saved, own.gradient}) plan.Add(mesh, kFirst, term, kFirst);
    }
  }
  plan.SetPass(std::nullopt);
  for (const int mesh : {0, 1}) plan.Transfer(mesh, kFirst, 1 - mesh, kSecond);
  for (const int mesh : {0, 1}) plan.Add(mesh, kFirst, kSecond, kState);
  return plan;
}

proto::View DenseView(int slot, const Shape& shape, int64_t offset_bytes, proto::ElementType type) {
  proto::View view;
  view.set_slot(slot);
  view.set_offset(offset_bytes);
  view.set_type(type);
  for (const int64_t size : shape) view.add_shape(size);
  for (const int64_t stride : DenseStrides(shape)) view.add_strides(stride);
  return view;
}

proto::Tiles TilesAlong(MeshAxes axes, int64_t size) {
  proto::Tiles tiles;
  tiles.set_axes(axes);
  tiles.set_size(size);
  return tiles;
}

proto::Location::Factor Factor(int dim, MeshAxes axes, int64_t size, int64_t inner) {
  proto::Location::Factor factor;
  factor.set_dim(dim);
  factor.set_inner(inner);
  *factor.mutable_tiles() = TilesAlong(axes, size);
  return factor;
}

proto::Kernel Sum(const proto::View& left, const proto::View& right, const proto::View& target) {
  proto::Kernel kernel;
  *kernel.add_inputs() = left;
  *kernel.add_inputs() = right;
  *kernel.add_outputs() = target;
  AddStep(kernel, proto::FN_ADD, proto::FLOAT32, {0, 1});
  return kernel;
}

proto::Kernel Counting(const proto::View& target, double first) {
  proto::Kernel kernel;
  *kernel.add_outputs() = target;
  AddStep(kernel, proto::FN_INDEX, proto::INT64, {}).set_add_first_row(true);
  AddStep(kernel, proto::FN_CAST, proto::FLOAT32, {0});
  AddStep(kernel, proto::FN_CONSTANT, proto::FLOAT32, {}).set_constant(first);
  AddStep(kernel, proto::FN_ADD, proto::FLOAT32, {1, 2});
  return kernel;
}

proto::Kernel CollectiveAt(const MeshPlace& place, proto::Collective::Kind kind,
                           const proto::Tiles& tiles, int64_t inner, const proto::View& input,
                           const proto::View& output) {
  const auto shaped = [&](const proto::View& view, bool is_tile) {
    const int64_t size = is_tile ? place.Tile(tiles).size() : tiles.size();
    return DenseView(view.slot(), {size, inner}, view.offset(), view.type());
  };
  proto::Kernel kernel;
  kernel.set_name("exchange");
  kernel.mutable_collective()->set_kind(kind);
  *kernel.mutable_collective()->mutable_tiles() = tiles;
  *kernel.add_inputs() = shaped(input, kind == proto::Collective::ALL_GATHER);
  *kernel.add_outputs() = shaped(output, kind == proto::Collective::REDUCE_SCATTER);
  return kernel;
}

proto::Kernel AllToAllAt(const MeshPlace& place, const proto::Tiles& tiles, int64_t gathered,
                         int64_t inner, const proto::View& input, const proto::View& output) {
  proto::Kernel kernel =
      CollectiveAt(place, proto::Collective::ALL_TO_ALL, tiles, inner, input, output);
  kernel.mutable_collective()->set_gathered(gathered);
  const Shape before = {tiles.size(), place.Tile(GatheredTiles(kernel.collective())).size(), inner};
  const Shape after = {gathered, place.Tile(tiles).size(), inner};
  *kernel.mutable_inputs(0) = DenseView(input.slot(), before, input.offset(), input.type());
  *kernel.mutable_outputs(0) = DenseView(output.slot(), after, output.offset(), output.type());
  return kernel;
}

proto::Route::Piece Piece(int source_device, int target_device, int64_t source_offset,
                          int64_t target_offset, int64_t floats) {
  proto::Route::Piece piece;
  piece.set_source_device(source_device);
  piece.set_target_device(target_device);
  piece.set_source_offset(source_offset * kFloatBytes);
  piece.set_target_offset(target_offset * kFloatBytes);
  piece.set_bytes(floats * kFloatBytes);
  return piece;
}

proto::Route::Piece Repeated(proto::Route::Piece piece, int64_t repeats, int64_t source_stride,
                             int64_t target_stride) {
  piece.set_repeats(repeats);
  piece.set_source_stride(source_stride * kFloatBytes);
  piece.set_target_stride(target_stride * kFloatBytes);
  return piece;
}

}  // namespace pipeshard
