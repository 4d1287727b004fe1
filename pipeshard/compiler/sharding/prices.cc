#include "pipeshard/compiler/sharding/prices.h"

#include <cmath>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/cost/link_cost.h"
#include "pipeshard/plan/kernels/float_views.h"

namespace pipeshard {
namespace {

using Kind = Resharding::Kind;

// What the fullest device has of `size` indices.
int64_t LargestTile(int64_t size, const MeshShape& mesh, int axes) {
  return CeilDiv(CeilDiv(size, GroupSize(mesh, axes & proto::ROW_AXIS)),
                 GroupSize(mesh, axes & proto::COLUMN_AXIS));
}

// The fullest device's share of things that axes split. `rows` is the one that time splits too.
template <typename Factor>
double Share(const std::array<const Factor*, kMeshAxes>& splits, const Factor* rows,
             const MeshSetting& setting) {
  const auto axes_of = [&](const Factor& factor) {
    int axes = 0;
    for (int axis = 0; axis < kMeshAxes; ++axis) {
      if (splits[axis] != nullptr && *splits[axis] == factor) axes |= OnlyAxis(axis);
    }
    return axes;
  };
  const auto share_of = [&](const Factor& factor, int64_t size) {
    return static_cast<double>(LargestTile(size, setting.shape(), axes_of(factor))) /
           static_cast<double>(factor.size);
  };
  double share = rows == nullptr ? 1 : share_of(*rows, setting.microbatch_rows);
  for (int axis = 0; axis < kMeshAxes; ++axis) {
    const Factor* factor = splits[axis];
    if (factor == nullptr || (rows != nullptr && *factor == *rows)) continue;
    if (axis == 0 || axes_of(*factor) != proto::BOTH_AXES) share *= share_of(*factor, factor->size);
  }
  return share;
}

// Whether it shows a frozen weight that has no float32 copy.
bool IsStoredNarrow(const Module& module, int value) {
  while (module.producer(value).op->IsView()) value = module.producer(value).operands[0];
  return IsSource(module.producer(value)) && module.value(value).type.dtype == DType::kBFloat16;
}

const FactorRule::Part* OrNull(const std::optional<FactorRule::Part>& part) {
  return part ? &*part : nullptr;
}

}  // namespace

void Price::Add(const Price& other, double times) {
  forward += times * other.forward;
  backward += times * other.backward;
  weight_gradient += times * other.weight_gradient;
  once += times * other.once;
  overlapping += times * other.overlapping;
  state_bytes += times * other.state_bytes;
  saved_bytes += times * other.saved_bytes;
  late_saved_bytes += times * other.late_saved_bytes;
  late_gradient_bytes += times * other.late_gradient_bytes;
}

std::vector<PathStep> CostlySteps(const std::vector<ReshardStep>& path) {
  std::vector<PathStep> steps;
  steps.reserve(path.size());
  for (const auto& [change, after] : path)
    steps.push_back({change.kind, change.axes, SplitAxes(after) & ~change.axes});
  return steps;
}

double Pricer::Bytes(int value, const MeshLayout& layout) const {
  const ValueInfo& info = module_.value(value);
  const AxisLayout time = info.layout.axis(0);
  return static_cast<double>(info.type.bytes()) *
         Share<DimFactor>({FactorOf(layout[0]), FactorOf(layout[1])}, FactorOf(time), setting_);
}

// `bytes` is what the group has together.
double Pricer::StepSeconds(Kind kind, int axes, double bytes) const {
  const int ranks = GroupSize(setting_.shape(), axes);
  if (ranks == 1) return 0;
  const double launch = setting_.device.kernel_seconds;
  if (kind == Kind::kTakeTile) return launch + MemorySeconds(2 * bytes / ranks);
  const Link& link = setting_.links[axes];
  if (kind == Kind::kAllReduce)
    return CollectiveSeconds(link, proto::Collective::ALL_REDUCE, bytes);
  // Gathering and scattering often need a copy, to make each rank's part contiguous.
  return CollectiveSeconds(link, proto::Collective::ALL_GATHER, bytes) + launch +
         MemorySeconds(bytes);
}

double Pricer::Seconds(const std::vector<PathStep>& path, double bytes) const {
  double seconds = 0;
  for (const PathStep& step : path) {
    seconds +=
        StepSeconds(step.kind, step.axes, bytes / GroupSize(setting_.shape(), step.split_axes));
  }
  return seconds;
}

// What the fullest device has of a value that is a product's result. The depth is left out.
ProductShape Pricer::TileOf(int value, const MeshLayout& layout) const {
  const ValueInfo& info = module_.value(value);
  const AxisLayout time = info.layout.axis(0);
  const int rank = static_cast<int>(info.type.shape.size());
  ProductShape tile;
  for (int dim = 0; dim < rank; ++dim) {
    const auto factor_of = [dim](const AxisLayout& axis) {
      const DimFactor* factor = FactorOf(axis);
      return factor != nullptr && factor->dim == dim ? factor : nullptr;
    };
    double& size = dim == rank - 1 ? tile.columns : (dim == rank - 2 ? tile.rows : tile.batch);
    size *= std::round(
        static_cast<double>(info.type.shape[dim]) *
        Share<DimFactor>({factor_of(layout[0]), factor_of(layout[1])}, factor_of(time), setting_));
  }
  return tile;
}

// Of a link's activations, which take `bytes`, how much is in the cache. About half of them were
// made just before, and the others come from another pass.
double Pricer::WarmShare(double bytes) const { return CachedShare(setting_.device, bytes) / 2; }

// A product and its two gradients have the same three tensors, and each writes another of them.
Price Pricer::ProductPrice(const Node& node, const LinkFacts& facts, const Option& option,
                           const OptionFinder& finder, double share) const {
  const Shape& a = module_.value(node.operands[0]).type.shape;
  const auto depth = static_cast<double>(a.rbegin()[node.As<Product>()->transpose_a ? 1 : 0]);
  const double flops = 2 * share * depth *
                       static_cast<double>(NumElements(module_.value(node.results[0]).type.shape));
  const std::array values = {node.operands[0], node.operands[1], node.results[0]};
  const std::array layouts = {&option.operands[0], &option.operands[1], &option.results[0]};
  std::array<double, 3> bytes;
  KernelWork shared = {.is_narrow = module_.value(values[0]).type.dtype != DType::kFloat32};
  for (size_t i = 0; i < values.size(); ++i) {
    shared.bytes += bytes[i] = Bytes(values[i], *layouts[i]);
    if (!finder.IsWeightLike(values[i])) shared.cached_bytes += bytes[i];
  }
  shared.cached_bytes *= WarmShare(shared.cached_bytes);
  Price price;
  for (size_t i = 0; i < values.size(); ++i) {
    const bool is_forward = i == 2;
    if (flops == 0 || !(is_forward || facts.has_gradient[i])) continue;
    ProductShape product = TileOf(values[i], *layouts[i]);
    const double outputs = product.batch * product.rows * product.columns;
    product.depth = flops / (2 * outputs);
    KernelWork work = shared;
    work.flops = PaddedFlops(product, setting_.device);
    const bool accumulates = !is_forward && finder.IsWeightLike(values[i]);
    if (accumulates) work.bytes += 2 * kFloatBytes * outputs - bytes[i];
    double& pass = accumulates ? price.weight_gradient : price.backward;
    (is_forward ? price.forward : pass) += SecondsOf(work, setting_.device);
  }
  return price;
}

bool Pricer::Allows(const Option& option, const std::optional<FactorRule::Part>& batch) const {
  const Strategy& strategy = option.strategy;
  for (int axis = 0; axis < kMeshAxes; ++axis) {
    if (!strategy[axis].part || strategy[axis].part == batch) continue;
    const int axes = strategy[0] == strategy[1] ? proto::BOTH_AXES : OnlyAxis(axis);
    if (strategy[axis].part->size < GroupSize(setting_.shape(), axes)) return false;
  }
  return true;
}

Price Pricer::WeightPrice(int value, const Option& option, int operand, bool trains) const {
  const ValueInfo& info = module_.value(value);
  const MeshLayout& layout = option.operands[operand];
  const double used = Bytes(value, layout);
  const double master = used / static_cast<double>(SizeOf(info.type.dtype)) *
                        (IsStoredNarrow(module_, value) ? 2 : kFloatBytes);
  const bool is_matrix =
      std::ranges::count_if(info.type.shape, [](int64_t n) { return n > 1; }) >= 2;
  const StateSharding state = is_matrix ? setting_.state : StateSharding::kNone;
  const int copy_axes = state == StateSharding::kNone ? 0 : setting_.axes() & ~SplitAxes(layout);
  const double own = master / GroupSize(setting_.shape(), copy_axes);
  const int partial_axes = AxesWhere(option.OperandGradient(operand), IsPartial);
  const double gather = StepSeconds(Kind::kAllGather, copy_axes, used);
  const Kind reduction = copy_axes == 0 ? Kind::kAllReduce : Kind::kReduceScatter;
  const double reduce = StepSeconds(reduction, partial_axes, master);

  Price price = {.state_bytes = own};
  if (state == StateSharding::kZero3 && copy_axes != 0) {
    price.forward = price.backward = gather;
    price.weight_gradient = trains ? reduce + MemorySeconds(3 * own) : 0;
    price.state_bytes += (used < master ? own * used / master : 0) + (trains ? own : 0);
  } else {
    const double clear = MemorySeconds((setting_.device.is_cpu() ? 2 : 1) * master);
    price.once = gather + (trains ? clear : 0);
    // Gradients travel in buckets, which share their latency. A CPU cannot compute meanwhile.
    const double latency = StepSeconds(reduction, partial_axes, 0);
    (setting_.device.is_cpu() ? price.once : price.overlapping) += trains ? reduce - latency : 0;
    price.state_bytes += (used < master || copy_axes != 0 ? used : 0) +
                         (trains ? master + (copy_axes != 0 ? own : 0) : 0);
  }
  if (trains) {
    price.state_bytes += step_.moments * own;
    price.once += MemorySeconds((4 + 2 * step_.moments) * own);
  }
  return price;
}

std::vector<Price> Pricer::PricesOf(const Node& node, const LinkFacts& facts,
                                    const std::vector<Option>& options, const OptionFinder& finder,
                                    const std::optional<FactorRule::Part>& batch) const {
  PassWork work;
  for (size_t pass = 0; pass < work.size(); ++pass) {
    const PassOps& ops = *facts.passes()[pass];
    if (ops.pointwise.bytes > 0) work[pass].push_back(ops.pointwise);
    for (const proto::Kernel& kernel : ops.kernels) {
      // The rate of a product depends on the shape of its tile, so ProductPrice has those.
      if (kernel.has_matmul() && node.As<Product>() != nullptr) continue;
      work[pass].push_back(WorkOf(kernel, setting_.device));
    }
  }
  std::vector<Price> prices;
  prices.reserve(options.size());
  for (const Option& option : options) {
    prices.push_back(PriceOf(node, facts, work, option, finder, batch));
  }
  return prices;
}

Price Pricer::PriceOf(const Node& node, const LinkFacts& facts, const PassWork& work,
                      const Option& option, const OptionFinder& finder,
                      const std::optional<FactorRule::Part>& batch) const {
  Price price;
  double whole_bytes = 0;
  double local_bytes = 0;
  const int operands = static_cast<int>(node.operands.size());
  for (int i = 0; i < std::ssize(facts.is_saved); ++i) {
    const int value = i < operands ? node.operands[i] : node.results[i - operands];
    const double bytes =
        Bytes(value, i < operands ? option.operands[i] : option.results[i - operands]);
    const bool is_weight = finder.IsWeightLike(value);
    if (is_weight) price.Add(WeightPrice(value, option, i, facts.has_gradient[i]));
    if (facts.is_saved[i]) price.saved_bytes += bytes;
    if (!facts.weight_gradient.kernels.empty() && node.As<PointwiseFunction>() == nullptr) {
      if (facts.is_saved[i]) price.late_saved_bytes += bytes;
      if (i == operands) price.late_gradient_bytes += bytes;
    }
    if (is_weight) continue;  // Only a product reads all of one for each microbatch.
    whole_bytes += static_cast<double>(module_.value(value).type.bytes());
    local_bytes += bytes;
  }
  const double flop_share = Share<FactorRule::Part>(
      {OrNull(option.strategy[0].part), OrNull(option.strategy[1].part)}, OrNull(batch), setting_);
  const double byte_share = whole_bytes > 0 ? local_bytes / whole_bytes : 0;
  if (node.As<Product>() != nullptr)
    price.Add(ProductPrice(node, facts, option, finder, flop_share));
  const std::array seconds = {&price.forward, &price.backward, &price.weight_gradient};
  for (size_t pass = 0; pass < work.size(); ++pass) {
    *seconds[pass] += facts.passes()[pass]->launches * setting_.device.kernel_seconds;
    for (KernelWork tile : work[pass]) {
      tile.operations *= tile.flops > 0 ? flop_share : byte_share;
      tile.flops *= flop_share;
      tile.bytes *= byte_share;
      tile.cached_bytes = tile.bytes * WarmShare(local_bytes);
      *seconds[pass] += SecondsOf(tile, setting_.device);
    }
  }
  return price;
}

}  // namespace pipeshard
