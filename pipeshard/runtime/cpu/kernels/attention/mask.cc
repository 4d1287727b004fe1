#include "pipeshard/runtime/cpu/kernels/attention/mask.h"

#include <algorithm>

#include "pipeshard/base/bfloat16.h"
#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard::cpu {
namespace {

constexpr int64_t kCell = kAttentionBlock * kAttentionBlock;
static_assert(sizeof(KeyRun) == MaskScratch::kRunBytes);
constexpr int kQueryDim = 2;
constexpr int kKeyDim = 3;

bool Varies(const proto::View& view, int dim) {
  return view.shape(dim) > 1 && view.strides(dim) != 0;
}

template <typename T>
Bounds ScanElements(const std::byte* start, int64_t stride, int64_t first, int64_t count) {
  Bounds bounds = kEmptyBounds;
  for (int64_t i = first; i < first + count; ++i) {
    using Number = std::conditional_t<std::is_same_v<T, BFloat16>, float, T>;
    const auto element =
        static_cast<double>(static_cast<Number>(reinterpret_cast<const T*>(start)[i * stride]));
    if (std::isnan(element)) return kUnknownBounds;
    bounds = {std::min(bounds.low, element), std::max(bounds.high, element)};
  }
  return bounds;
}

template <typename T>
void FillCell(std::byte* cell, T value) {
  std::fill_n(reinterpret_cast<T*>(cell), kCell, value);
}

template <typename T>
Matrix<T> QueryMajor(std::byte* cell) {
  return {reinterpret_cast<T*>(cell), 1, kAttentionBlock};
}

}  // namespace

MaskProgram::MaskProgram(const AttentionViews& views) : scratch(views) {
  if (views.bias != nullptr) inputs = {*views.bias};
  if (!views.options.has_mask()) return;
  std::vector<proto::ElementType> types;
  for (const proto::View* input : views.mask) {
    inputs.push_back(*input);
    types.push_back(ToProto(ComputeType(ToDType(input->type()))));
  }
  for (const proto::Elementwise::Step& given : views.options.mask().steps()) {
    Step& step = steps.emplace_back(
        Step{given.function(), ComputeType(ToDType(given.type())), given.constant()});
    std::ranges::copy(given.operands(), step.operands.begin());
    if (!given.operands().empty())
      step.run = FindStepFunction(step.function, types[step.operands[0]], ToProto(step.dtype));
    types.push_back(ToProto(step.dtype));
  }
  result = views.options.mask().results(0);
}

BlockMask::BlockMask(const MaskProgram& program, const KernelArguments& arguments)
    : program_(program), arguments_(arguments) {
  std::byte* next = arguments.scratch + program.scratch.registers;
  addends_ = reinterpret_cast<float*>(std::exchange(next, next + program.scratch.addends));
  trees_ = reinterpret_cast<Bounds*>(std::exchange(next, next + program.scratch.trees));
  bounds_ = reinterpret_cast<Bounds*>(std::exchange(next, next + program.scratch.bounds));
  runs_ = program.scratch.runs == 0 ? &only_run_ : reinterpret_cast<KeyRun*>(next);
  // Lanes without a query are computed too, and a bool must be 0 or 1.
  std::fill_n(arguments.scratch, program.scratch.registers, std::byte{0});
  auto value = static_cast<int>(program.inputs.size());
  for (const MaskProgram::Step& step : program.steps) {
    std::byte* const cell = Register(value++);
    if (step.run != nullptr) continue;
    if (step.dtype == DType::kFloat32) FillCell(cell, static_cast<float>(step.constant));
    if (step.dtype == DType::kInt64) FillCell(cell, SaturateToInt64(step.constant));
    if (step.dtype == DType::kBool) FillCell<uint8_t>(cell, step.constant != 0 ? 1 : 0);
  }
}

void BlockMask::Find(const QueryBlock& block, bool keeps_finite) {
  count_ = 0;
  if (program_.scratch.runs == 0) return Add(0, block.keys, /*has_addends=*/false);
  const QueryBlock before = std::exchange(block_, block);
  keeps_finite_ = keeps_finite;
  left_out_finite_ = false;
  const auto differs = [&](const proto::View& input) {
    return Varies(input, kKeyDim) && Varies(input, 1) && block.head != before.head;
  };
  if (block.batch != before.batch || std::ranges::any_of(program_.inputs, differs)) BuildTrees();
  for (int i = 0; i < std::ssize(program_.inputs); ++i) {
    const proto::View& input = program_.inputs[i];
    bounds_[i] = Varies(input, kKeyDim) ? StoredAs(ToDType(input.type()), kUnknownBounds)
                                        : Scan(input, kQueryDim, block.first, block.queries);
  }
  Visit(1, 0, program_.scratch.leaves * kAttentionBlock);
}

std::byte* BlockMask::Register(int value) const {
  return arguments_.scratch + value * kCell * int64_t{sizeof(int64_t)};
}

// Of the block's head.
const std::byte* BlockMask::StartOf(const proto::View& input) const {
  const int64_t elements = block_.batch * input.strides(0) + block_.head * input.strides(1);
  return arguments_.slots[input.slot()] + input.offset() + elements * SizeOf(ToDType(input.type()));
}

Bounds BlockMask::Scan(const proto::View& input, int dim, int64_t first, int64_t count) const {
  const auto scan = input.type() == proto::INT64      ? ScanElements<int64_t>
                    : input.type() == proto::BOOL     ? ScanElements<uint8_t>
                    : input.type() == proto::BFLOAT16 ? ScanElements<BFloat16>
                                                      : ScanElements<float>;
  if (count <= 0) return kEmptyBounds;
  return StoredAs(ToDType(input.type()), scan(StartOf(input), input.strides(dim), first, count));
}

// For each input with a value for each key. Node n has the children 2n and 2n + 1.
void BlockMask::BuildTrees() {
  const int64_t leaves = program_.scratch.leaves;
  for (int i = 0; i < std::ssize(program_.inputs); ++i) {
    const proto::View& input = program_.inputs[i];
    if (!Varies(input, kKeyDim) || Varies(input, kQueryDim)) continue;
    Bounds* const tree = trees_ + 2 * leaves * i;
    for (int64_t cell = 0; cell < leaves; ++cell) {
      const int64_t first = cell * kAttentionBlock;
      tree[leaves + cell] =
          Scan(input, kKeyDim, first, std::min(kAttentionBlock, input.shape(kKeyDim) - first));
    }
    for (int64_t node = leaves - 1; node > 0; --node)
      tree[node] = Union(tree[2 * node], tree[2 * node + 1]);
  }
}

Bounds BlockMask::BoundsAt(int64_t node) {
  int value = 0;
  for (const proto::View& input : program_.inputs) {
    if (Varies(input, kKeyDim) && !Varies(input, kQueryDim))
      bounds_[value] = trees_[2 * program_.scratch.leaves * value + node];
    ++value;
  }
  for (const auto& [function, dtype, constant, run, operands] : program_.steps) {
    const auto [a, b, c] = operands;
    bounds_[value++] = run == nullptr
                           ? BoundsOf(proto::FN_CAST, dtype, {Bounds{constant, constant}})
                           : BoundsOf(function, dtype, {bounds_[a], bounds_[b], bounds_[c]});
  }
  return bounds_[program_.result];
}

void BlockMask::Visit(int64_t node, int64_t first, int64_t keys) {
  const int64_t shown = std::min(keys, block_.keys - first);
  if (shown <= 0) return;
  const Bounds bounds = BoundsAt(node);
  if (LeavesOut(bounds.high)) return;
  if (bounds.IsExactly(0)) return Add(first, shown, /*has_addends=*/false);
  if (keys == kAttentionBlock) return Compute(first, shown);
  Visit(2 * node, first, keys / 2);
  Visit(2 * node + 1, first + keys / 2, keys / 2);
}

void BlockMask::Load(int input, int64_t first, int64_t keys) {
  const proto::View& view = program_.inputs[input];
  const DType dtype = ToDType(view.type());
  const int64_t elements = block_.first * view.strides(kQueryDim) + first * view.strides(kKeyDim);
  const StoredMatrix source = {const_cast<std::byte*>(StartOf(view)) + elements * SizeOf(dtype),
                               view.strides(kQueryDim), view.strides(kKeyDim), dtype};
  std::byte* const cell = Register(input);
  if (dtype == DType::kInt64) {
    CopyMatrix(block_.queries, keys, source.As<int64_t>(), QueryMajor<int64_t>(cell));
  } else if (dtype == DType::kBool) {
    CopyMatrix(block_.queries, keys, source.As<uint8_t>(), QueryMajor<uint8_t>(cell));
  } else {
    LoadMatrix(block_.queries, keys, source, QueryMajor<float>(cell));
  }
}

void BlockMask::Compute(int64_t first, int64_t keys) {
  int value = 0;
  while (value < std::ssize(program_.inputs)) Load(value++, first, keys);
  for (const MaskProgram::Step& step : program_.steps) {
    const auto [a, b, c] = step.operands;
    if (step.run != nullptr)
      step.run(Register(a), Register(b), Register(c), Register(value), keys * kAttentionBlock);
    ++value;
  }
  const auto* const result = reinterpret_cast<const float*>(Register(program_.result));
  float largest = -INFINITY;
  for (int64_t i = 0; i < keys * block_.queries && largest <= kMaskedBias; ++i) {
    const float bias = result[i / block_.queries * kAttentionBlock + i % block_.queries];
    if (!(bias <= largest)) largest = bias;
  }
  if (LeavesOut(largest)) return;
  std::copy_n(result, keys * kAttentionBlock, addends_ + rows() * kAttentionBlock);
  Add(first, keys, /*has_addends=*/true);
}

bool BlockMask::LeavesOut(double largest) {
  if (largest == -INFINITY) return true;
  const bool is_left_out = largest <= kMaskedBias && !keeps_finite_;
  left_out_finite_ |= is_left_out;
  return is_left_out;
}

void BlockMask::Add(int64_t first, int64_t keys, bool has_addends) {
  KeyRun* const last = count_ == 0 ? nullptr : runs_ + count_ - 1;
  if (last != nullptr && last->first + last->keys == first && last->has_addends == has_addends) {
    last->keys += keys;
  } else if (keys > 0) {
    runs_[count_] = {first, keys, rows(), has_addends};
    ++count_;
  }
}

}  // namespace pipeshard::cpu
