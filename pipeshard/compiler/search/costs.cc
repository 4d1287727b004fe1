#include "pipeshard/compiler/search/costs.h"

#include <algorithm>

#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/compiler/passes/split_batch.h"

namespace pipeshard {
namespace {

constexpr double kKernelLaunchSeconds = 0.3e-6;

// The line through a cost at one row and at all of them.
RowCost Fit(int64_t batch, const std::function<double(const BatchTile&)>& cost) {
  const double one = cost({.grid = {batch, 1}});
  if (batch == 1) return {.fixed = one};
  const double per_row = (cost({}) - one) / static_cast<double>(batch - 1);
  return {one - per_row, per_row};
}

double Seconds(const Op& op, const OpTypes& types, const DeviceSpec& device) {
  const Cost cost = op.CostOf(types);
  double bytes = 0;
  for (const TensorType& type : types.operands) bytes += static_cast<double>(type.bytes());
  for (const TensorType& type : types.results) bytes += static_cast<double>(type.bytes());
  return (op.IsView() ? 0 : kKernelLaunchSeconds) + cost.flops / device.flops_per_second +
         cost.memory_passes * bytes / device.memory_bytes_per_second;
}

}  // namespace

ChainCosts::ChainCosts(const Module& module, const Chain& chain, int64_t batch,
                       const DeviceSpec& device)
    : before_(chain.size() + 1) {
  for (int id = 0; id < module.node_count(); ++id) {
    const Node& node = module.node(id);
    if (node.As<Accumulation>() != nullptr) {
      for (int term : node.operands) {
        const int link = chain.link_of[module.value(term).node];
        if (link == Chain::kUnanchored) continue;
        before_[link + 1].gradient_bytes += static_cast<double>(module.value(term).type.bytes());
      }
    }
    if (chain.link_of[id] == Chain::kUnanchored) continue;
    Totals& totals = before_[chain.link_of[id] + 1];
    (node.origin.role == Role::kForward ? totals.forward : totals.backward)
        .Add(Fit(batch, [&](const BatchTile& tile) {
          return Seconds(*node.op, tile.TypesOf(module, node), device);
        }));
  }
  AddCrossings(module, chain, batch);
  for (size_t i = 1; i < before_.size(); ++i) {
    before_[i].forward.Add(before_[i - 1].forward);
    before_[i].backward.Add(before_[i - 1].backward);
    before_[i].crossing.Add(before_[i - 1].crossing);
    before_[i].gradient_bytes += before_[i - 1].gradient_bytes;
  }
}

// A value enters the running sum after its own link, and leaves it after its last use.
void ChainCosts::AddCrossings(const Module& module, const Chain& chain, int64_t batch) {
  std::vector<int> last_use(module.value_count(), -1);
  for (int link = 0; link < chain.size(); ++link) {
    for (int operand : module.node(chain.links[link]).operands) last_use[operand] = link;
  }
  for (int link = 0; link < chain.size(); ++link) {
    for (int result : module.node(chain.links[link]).results) {
      if (last_use[result] < 0) continue;
      const RowCost bytes = Fit(batch, [&](const BatchTile& tile) {
        return static_cast<double>(tile.TypeOf(module.value(result)).bytes());
      });
      before_[link + 1].crossing.Add(bytes);
      before_[last_use[result] + 1].crossing.Add(bytes, -1);
    }
  }
}

double ChainCosts::ForwardSeconds(Interval links, int64_t rows) const {
  return before_[links.end].forward.At(rows) - before_[links.begin].forward.At(rows);
}

double ChainCosts::BackwardSeconds(Interval links, int64_t rows) const {
  return before_[links.end].backward.At(rows) - before_[links.begin].backward.At(rows);
}

double ChainCosts::GradientBytes(Interval links) const {
  return before_[links.end].gradient_bytes - before_[links.begin].gradient_bytes;
}

}  // namespace pipeshard
