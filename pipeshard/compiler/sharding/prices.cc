#include "pipeshard/compiler/sharding/prices.h"

#include <bit>
#include <cmath>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/cost/link_cost.h"
#include "pipeshard/plan/kernels/float_views.h"
#include "pipeshard/plan/kernels/routed_shape.h"

namespace pipeshard {
namespace {

using Kind = Resharding::Kind;

// The fullest device's share of things that axes split. `factor_of(axis)` may be null, and `rows`
// is the factor that time splits too.
template <typename Factor, typename FactorOfAxis>
double Share(const FactorOfAxis& factor_of, const Factor* rows, const MeshSetting& setting) {
  const AxisSizes& shape = setting.shape();
  MeshAxes counted = 0;
  const auto share_of = [&](const Factor& factor, int64_t tile) {
    for (int axis = 0; axis < std::ssize(shape); ++axis) {
      const Factor* own = factor_of(axis);
      if (own == nullptr || *own != factor) continue;
      tile = CeilDiv(tile, shape[axis]);
      counted |= OnlyAxis(axis);
    }
    return static_cast<double>(tile) / static_cast<double>(factor.size);
  };
  double share = rows == nullptr ? 1 : share_of(*rows, setting.microbatch_rows);
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    const Factor* factor = factor_of(axis);
    if (factor != nullptr && !HasAxis(counted, axis)) share *= share_of(*factor, factor->size);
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
  collectives += times * other.collectives;
  once += times * other.once;
  overlapping += times * other.overlapping;
  prefetched += times * other.prefetched;
  state_bytes += times * other.state_bytes;
  saved_bytes += times * other.saved_bytes;
  remade_bytes += times * other.remade_bytes;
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
         Share([&](int axis) { return FactorOf(layout[axis]); }, FactorOf(time), setting_);
}

double Pricer::TensorBytes(const Node& node, const Option& option, int tensor) const {
  const int result = tensor - static_cast<int>(node.operands.size());
  return result < 0 ? Bytes(node.operands[tensor], option.operands[tensor])
                    : Bytes(node.results[result], option.results[result]);
}

double Pricer::StepSeconds(Kind kind, MeshAxes axes, double bytes) const {
  if (GroupSize(setting_.shape(), axes) == 1 || kind == Kind::kTakeTile) return 0;
  const GroupLinks& links = setting_.links[axes];
  return CollectiveSeconds(
      kind == Kind::kAllToAll ? links.all_to_all : links.gathering,
      kind == Kind::kAllReduce ? proto::Collective::ALL_REDUCE : proto::Collective::ALL_GATHER,
      bytes);
}

// The same inside a pass, with the copies that make each rank's part contiguous. Gathering and
// scattering need one about half of the time.
double Pricer::PassSeconds(Kind kind, MeshAxes axes, double bytes) const {
  const int ranks = GroupSize(setting_.shape(), axes);
  if (ranks == 1) return 0;
  const double exposed =
      StepSeconds(kind, axes, bytes) * (1 - setting_.device.hidden_collectives_share);
  const double launch = setting_.device.kernel_seconds;
  if (kind == Kind::kAllReduce) return exposed;
  if (kind == Kind::kAllGather || kind == Kind::kReduceScatter)
    return exposed + launch + MemorySeconds(bytes);
  return exposed + (kind == Kind::kAllToAll ? 2 : 1) * (launch + MemorySeconds(2 * bytes / ranks));
}

// Its copies have the size of the worst routing, and what travels that of an even one.
double Pricer::ExchangeSeconds(MeshAxes axis, double bytes, int64_t slots) const {
  constexpr double kLaunches = 6;  // With the host's wait for the counts.
  constexpr double kPassesOverAll = 6;
  const int ranks = GroupSize(setting_.shape(), axis);
  const double travel =
      StepSeconds(Kind::kAllToAll, axis, bytes * ranks * NeededShare(slots, ranks));
  return travel * (1 - setting_.device.hidden_collectives_share) +
         kLaunches * setting_.device.kernel_seconds + MemorySeconds(kPassesOverAll * bytes);
}

double Pricer::Seconds(const std::vector<PathStep>& path, double bytes, int64_t slots) const {
  double seconds = 0;
  for (const PathStep& step : path) {
    const double own = bytes / GroupSize(setting_.shape(), step.split_axes);
    seconds += PassSeconds(step.kind, step.axes, own);
    const bool can_exchange = slots > 0 && path.size() == 1 &&
                              step.axes == setting_.grid.ExpertAxes() &&
                              std::has_single_bit(static_cast<unsigned>(step.axes)) &&
                              (step.kind == Kind::kAllGather || step.kind == Kind::kReduceScatter);
    if (can_exchange) return std::min(seconds, ExchangeSeconds(step.axes, own, slots));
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
        Share([&](int axis) { return factor_of(layout[axis]); }, factor_of(time), setting_));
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
  KernelWork shared = {.operands = ProductType(module_.value(values[0]).type.dtype,
                                               module_.value(values[1]).type.dtype)};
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

// Each pass reads or writes all of the device's experts, however few the rows are.
Price Pricer::RoutedPrice(const Node& node, const LinkFacts& facts, const Option& option) const {
  const TensorType& matrices = module_.value(node.operands[1]).type;
  const ProductShape x = TileOf(node.operands[0], option.operands[0]);
  const ProductShape slots = TileOf(node.operands[2], option.operands[2]);
  const ProductShape each = {.batch = TileOf(node.operands[1], option.operands[1]).batch,
                             .rows = slots.rows * slots.columns /
                                     static_cast<double>(std::max<int64_t>(matrices.shape[0], 1)),
                             .columns = TileOf(node.results[0], option.results[0]).columns,
                             .depth = x.columns};
  const DType operands = ProductType(module_.value(node.operands[0]).type.dtype, matrices.dtype);
  KernelWork work = {.flops = RoutedFlops(each, operands, setting_.device), .operands = operands};
  for (int tensor = 0; tensor < std::ssize(facts.is_saved); ++tensor)
    work.bytes += TensorBytes(node, option, tensor);
  Price price = {.forward = SecondsOf(work, setting_.device)};
  if (facts.has_gradient[0]) price.backward = price.forward;
  work.bytes +=
      2 * kFloatBytes * each.batch * each.columns * each.depth - TensorBytes(node, option, 1);
  if (facts.has_gradient[1]) price.weight_gradient = SecondsOf(work, setting_.device);
  return price;
}

bool Pricer::Allows(const Option& option, const std::optional<FactorRule::Part>& batch) const {
  const Grid& grid = setting_.grid;
  for (int axis = 0; axis < std::ssize(grid.shape); ++axis) {
    const std::optional<FactorRule::Part>& part = option.strategy[axis].part;
    const bool is_asked_for =
        grid.kinds[axis] == AxisKind::kContext || grid.kinds[axis] == AxisKind::kExpert;
    if (!part || part == batch || is_asked_for) continue;
    int64_t devices = 1;
    for (int other = 0; other < std::ssize(grid.shape); ++other)
      devices *= option.strategy[other].part == part ? grid.shape[other] : 1;
    if (part->size < devices) return false;
  }
  return true;
}

WeightUse Pricer::UseOf(int value, const Option& option, int operand, bool trains) const {
  const TensorType& type = module_.value(value).type;
  const double bytes = Bytes(value, option.operands[operand]);
  return {bytes,
          bytes / static_cast<double>(SizeOf(type.dtype)) *
              (IsStoredNarrow(module_, value) ? 2 : kFloatBytes),
          SplitAxes(option.operands[operand]),
          AxesWhere(option.OperandGradient(operand), IsPartial),
          std::ranges::count_if(type.shape, [](int64_t n) { return n > 1; }) >= 2,
          trains};
}

Price Pricer::WeightPrice(const WeightUse& weight) const {
  const auto [used, master, split_axes, partial_axes, is_matrix, trains, forward_seconds] = weight;
  const StateSharding state = is_matrix ? setting_.state : StateSharding::kNone;
  const MeshAxes copy_axes = state == StateSharding::kNone ? 0 : setting_.axes() & ~split_axes;
  const double own = master / GroupSize(setting_.shape(), copy_axes);
  const double gather = StepSeconds(Kind::kAllGather, copy_axes, used);
  const Kind reduction = copy_axes == 0 ? Kind::kAllReduce : Kind::kReduceScatter;
  const double reduce = StepSeconds(reduction, partial_axes, master);
  Price price = {.state_bytes = own};
  if (state == StateSharding::kZero3 && copy_axes != 0) {
    const double exposed = 1 - setting_.device.hidden_collectives_share;
    // Ops without weights hide some too. The first of a pass and the last always show.
    constexpr double kWithOtherOps = 1.25;
    constexpr double kAtTheEnds = 0.125;
    const double beside = setting_.device.is_cpu() ? 0 : kWithOtherOps * forward_seconds;
    price.forward = exposed * std::max(gather - beside, kAtTheEnds * gather);
    const double back = gather + (trains ? reduce : 0);
    const double late = exposed * std::max(back - (trains ? 2 : 1) * beside, kAtTheEnds * back);
    price.backward = late > 0 ? late * gather / back : 0;
    price.weight_gradient = trains ? late - price.backward + MemorySeconds(3 * own) : 0;
    price.collectives = price.forward + late;
    price.state_bytes += (used < master ? own * used / master : 0) + (trains ? own : 0);
  } else {
    const double clear = MemorySeconds((setting_.device.is_cpu() ? 2 : 1) * master);
    price.once = trains ? clear : 0;
    (setting_.device.is_cpu() ? price.once : price.prefetched) += gather;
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

double Pricer::CopiedBytes(const WeightUse& weight) const {
  if (setting_.state == StateSharding::kNone || !weight.is_matrix ||
      weight.split_axes == setting_.axes())
    return 0;
  const double largest = weight.trains ? weight.master_bytes : weight.bytes;
  // Beside another split, the ranks' parts are seldom contiguous.
  const double packed = weight.split_axes != 0 ? largest : 0;
  if (setting_.state == StateSharding::kZero1) return packed;
  // Two more weights and gradients are on their way. An op without work has a table, which is far
  // larger than its neighbours.
  constexpr double kInFlight = 2.5;
  return packed + largest * (weight.forward_seconds > 0 ? kInFlight : 1);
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
      if ((kernel.has_matmul() && node.As<Product>() != nullptr) || IsRouted(kernel)) continue;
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
    const double bytes = TensorBytes(node, option, i);
    const bool is_weight = finder.IsWeightLike(value);
    if (facts.is_saved[i]) price.saved_bytes += bytes;
    if (facts.is_remade[i] && setting_.device.is_cpu() && bytes >= kLeastRemadeBytes)
      price.remade_bytes += bytes;
    if (!facts.weight_gradient.kernels.empty() && node.As<PointwiseFunction>() == nullptr) {
      if (facts.is_saved[i]) price.late_saved_bytes += bytes;
      if (i == operands) price.late_gradient_bytes += bytes;
    }
    if (is_weight) continue;  // Only a product reads all of one for each microbatch.
    whole_bytes += static_cast<double>(module_.value(value).type.bytes());
    local_bytes += bytes;
  }
  const double flop_share =
      Share([&](int axis) { return OrNull(option.strategy[axis].part); }, OrNull(batch), setting_);
  const double byte_share = whole_bytes > 0 ? local_bytes / whole_bytes : 0;
  if (node.As<Product>() != nullptr)
    price.Add(ProductPrice(node, facts, option, finder, flop_share));
  if (node.As<Routing>() != nullptr) price.Add(RoutedPrice(node, facts, option));
  const std::array seconds = {&price.forward, &price.backward, &price.weight_gradient};
  for (size_t pass = 0; pass < work.size(); ++pass) {
    *seconds[pass] += facts.passes()[pass]->launches * setting_.device.kernel_seconds;
    for (KernelWork tile : work[pass]) {
      tile.operations *= tile.flops > 0 ? flop_share : byte_share;
      tile.flops *= flop_share;
      tile.bytes *= node.As<Attending>() != nullptr ? flop_share : byte_share;
      tile.cached_bytes = tile.bytes * WarmShare(local_bytes);
      *seconds[pass] += SecondsOf(tile, setting_.device);
    }
  }
  price.product_seconds = node.op->HasProducts() ? price.forward : 0;
  for (int i = 0; i < operands; ++i) {
    if (!finder.IsWeightLike(node.operands[i])) continue;
    WeightUse weight = UseOf(node.operands[i], option, i, facts.has_gradient[i]);
    weight.forward_seconds = price.product_seconds;
    price.Add(WeightPrice(weight));
  }
  return price;
}

}  // namespace pipeshard
