// The part of MeshPartitioner that deals Muon's matrices out to the devices. Matrices of one shape
// are stacked, as many as there are devices, and the stack is split.
#include "pipeshard/compiler/ops/orthogonalize.h"
#include "pipeshard/compiler/partition/mesh_partitioner.h"

namespace pipeshard {

void MeshPartitioner::WriteOrthogonalizations() {
  const size_t devices = setting_.grid.devices();
  if (devices == 1) return;
  std::map<std::string, std::vector<HeldState>> alike;
  for (const HeldState& held : step_.state) {
    const auto update = index_.orthogonalized.find(module_.tables().state[held.entry].value);
    if (update == index_.orthogonalized.end()) continue;
    alike[module_.producer(update->second).op->ToString() +
          module_.value(update->second).type.ToString()]
        .push_back(held);
  }
  for (const auto& [key, weights] : alike) {
    for (size_t first = 0; first < weights.size(); first += devices)
      Orthogonalize(absl::MakeConstSpan(weights).subspan(first, devices));
  }
}

// They travel in bfloat16, to which the op would round them anyway.
void MeshPartitioner::Orthogonalize(absl::Span<const HeldState> weights) {
  std::vector<int> updates;
  std::vector<int> matrices;
  for (const HeldState& held : weights) {
    updates.push_back(index_.orthogonalized.at(module_.tables().state[held.entry].value));
    const int tile =
        Get(module_.producer(updates.back()).operands[0], builder_.LayoutOf(held.value));
    matrices.push_back(builder_.Reshard(builder_.Cast(tile, DType::kBFloat16), {}));
  }
  const ValueInfo matrix = builder_.info(matrices[0]);
  const int64_t rows = matrix.type.shape[0];
  ValueInfo stack = matrix;
  stack.type.shape[0] *= std::ssize(weights);
  const AxisLayout each = Split{{.size = std::ssize(weights), .inner = rows}};
  const MeshLayout dealt = With({}, setting_.axes(), each);
  const int own = builder_.Reshard(builder_.Append(ConcatOpOf(0), matrices, stack, {}), dealt);
  const int all =
      builder_.Reshard(builder_.Append(module_.producer(updates[0]).op, {own}, stack, dealt), {});
  for (int i = 0; i < std::ssize(weights); ++i) {
    const int update =
        builder_.Append(SliceOpOf({0, i * rows, stack.type.shape[0]}), {all}, matrix, {});
    Remember(updates[i], builder_.Reshard(update, builder_.LayoutOf(weights[i].value)));
  }
}

}  // namespace pipeshard
