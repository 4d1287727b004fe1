// Finds the cells that a bias hides or leaves alone, and whether it is only padding.
#include "pipeshard/runtime/cuda/kernels/attention/flash.h"
#include "pipeshard/runtime/cuda/kernels/elements.cuh"

namespace pipeshard::cuda {
namespace {

constexpr int kThreadsOfAQuery = kCellSide / kWide;
constexpr int kSurveyThreads = kCellSide * kThreadsOfAQuery;
// A key with a bias this low has no weight, beside one whose bias is ten times nearer to 0.
constexpr float kFarBelow = -1e30F;

// What some of the seen elements of a cell are.
enum Finding : unsigned { kNotZero = 1, kNotFarBelow = 2, kNotMinusInfinity = 4 };
constexpr int kFindingBits = 3;
constexpr int kCellsAtATime = 64 / kFindingBits;

// All threads of the block call it, and all get the result.
__device__ uint64_t BlockOr(uint64_t bits) {
  __shared__ uint64_t of_warps[kSurveyThreads / 32];
  for (int distance = 16; distance > 0; distance /= 2)
    bits |= __shfl_xor_sync(0xffffffff, bits, distance);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = bits;
  __syncthreads();
  for (const uint64_t of_warp : of_warps) bits |= of_warp;
  return bits;
}

// One thread's share of a query's row of the bias.
struct SurveyedRow {
  __device__ __forceinline__ unsigned Survey(int cell) {
    const int first = cell * kCellSide + static_cast<int>(threadIdx.x % kThreadsOfAQuery) * kWide;
    Pack<kWide> values;
    if (is_wide && first + kWide <= seen) {
      values = Load(bias, PackAt<kWide>{start + first});
    } else {
      for (int i = 0; i < kWide; ++i)
        values[i] = first + i < seen ? Load(bias, start + (first + i) * stride) : 0;
    }
    unsigned findings = 0;
    for (int i = 0; i < kWide; ++i) {
      if (first + i >= seen) continue;
      largest = fmaxf(largest, values[i]);
      if (values[i] != 0) findings |= kNotZero;
      if (!(values[i] <= kFarBelow)) findings |= kNotFarBelow;
      if (values[i] != -INFINITY) findings |= kNotMinusInfinity;
      if (values[i] != 0) first_changed = min(first_changed, first + i);
      if (values[i] == 0) ++zeros;
      if (values[i] <= kFarBelow) continue;
      first_shown = min(first_shown, first + i);
      last_shown = first + i;
    }
    return findings;
  }

  Floats bias;
  int64_t start;
  int64_t stride;
  int seen;  // The keys from here on do not count.
  bool is_wide;
  float largest = -INFINITY;
  int first_changed = seen;
  int first_shown = seen;
  int last_shown = -1;
  int zeros = 0;
};

template <typename T, typename Combine>
__device__ T CombineQuery(T value, Combine combine) {
  for (int distance = kThreadsOfAQuery / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffff, value, distance));
  }
  return value;
}

struct Survey {
  ScoreMask mask;
  bool is_aligned;
};

// A block takes one cell's queries over all keys.
__global__ void __launch_bounds__(kSurveyThreads) SurveyMask(const Survey survey) {
  const ScoreMask& mask = survey.mask;
  const int key_cells = CellsAlong(mask.keys);
  const int head = static_cast<int>(blockIdx.x) / CellsAlong(mask.queries);
  const int query_cell = static_cast<int>(blockIdx.x) % CellsAlong(mask.queries);
  const int query = query_cell * kCellSide + static_cast<int>(threadIdx.x) / kThreadsOfAQuery;
  const int64_t start = head / mask.heads * mask.strides.example +
                        head % mask.heads * mask.strides.head + query * mask.strides.query;
  const int seen = query >= mask.queries ? 0 : mask.ShownTo(query);
  SurveyedRow row = {mask.bias, start, mask.strides.key, seen,
                     survey.is_aligned && mask.strides.key == 1 && start % kWide == 0};

  // The cells hold their findings until the offsets are known.
  auto* const cells = reinterpret_cast<uint8_t*>(mask.cells) + int64_t{blockIdx.x} * key_cells;
  const int own = static_cast<int>(threadIdx.x);
  for (int first = 0; first < key_cells; first += kCellsAtATime) {
    const int count = min(kCellsAtATime, key_cells - first);
    uint64_t findings = 0;
#pragma unroll 3
    for (int i = 0; i < count; ++i) findings |= uint64_t{row.Survey(first + i)} << i * kFindingBits;
    findings = BlockOr(findings);
    if (own < count)
      cells[first + own] = findings >> own * kFindingBits & ((1 << kFindingBits) - 1);
  }

  float offset = CombineQuery(row.largest, [](float a, float b) { return fmaxf(a, b); });
  if (offset == -INFINITY) offset = 0;
  const int unchanged = CombineQuery(row.first_changed, [](int a, int b) { return min(a, b); });
  const int last_shown = CombineQuery(row.last_shown, [](int a, int b) { return max(a, b); });
  const int first_shown = CombineQuery(row.first_shown, [](int a, int b) { return min(a, b); });
  const int zeros = CombineQuery(row.zeros, [](int a, int b) { return a + b; });
  if (query < mask.queries && own % kThreadsOfAQuery == 0) {
    const int64_t place = int64_t{head} * mask.queries + query;
    mask.offsets[place] = offset;
    mask.prefixes[place] = last_shown < unchanged ? unchanged : 0;
    const bool is_run = last_shown == query && first_shown + zeros == query + 1;
    if (mask.starts != nullptr) mask.starts[place] = is_run ? first_shown : -1;
  }
  const bool has_offsets = BlockOr(offset != 0 ? 1 : 0) != 0;
  // A query whose every key is masked by a finite number weighs them all.
  const Finding shows =
      BlockOr(offset <= kFarBelow / 10 ? 1 : 0) != 0 ? kNotMinusInfinity : kNotFarBelow;
  for (int cell = own; cell < key_cells; cell += kSurveyThreads) {
    const Cell shown = has_offsets || (cells[cell] & kNotZero) != 0 ? Cell::kMixed : Cell::kPlain;
    cells[cell] = static_cast<uint8_t>((cells[cell] & shows) != 0 ? shown : Cell::kHidden);
  }
}

// One block. The last query of an example sees all keys that any does.
__global__ void __launch_bounds__(kSurveyThreads) SurveyPadding(const PaddingSurvey survey) {
  const ScoreMask& mask = survey.mask;
  const auto length_of = [&](int example) {
    return mask.prefixes[(example + 1) * mask.queries - 1];
  };
  uint64_t refuted = 0;  // A bit for each MaskKind.
#pragma unroll 8
  for (int row = threadIdx.x; row < mask.examples * mask.queries; row += kSurveyThreads) {
    const int prefix = mask.prefixes[row];
    const int length = length_of(row / mask.queries);
    if (prefix == 0 || prefix != length) refuted |= 1 << kPadding;
    if (prefix == 0 || prefix != min(row % mask.queries + 1, length)) {
      refuted |= 1 << kCausalAndPadding;
    }
  }
  refuted = BlockOr(refuted);
  for (int example = threadIdx.x; example < survey.examples; example += kSurveyThreads) {
    survey.query_lengths[example] = mask.queries;
    survey.key_lengths[example] = length_of(mask.examples > 1 ? example : 0);
  }
  if (threadIdx.x != 0) return;
  const auto holds = [&](MaskKind kind) { return (refuted >> kind & 1) == 0; };
  *survey.kind = holds(kCausalAndPadding) ? kCausalAndPadding
                 : holds(kPadding)        ? kPadding
                                          : kAnyMask;
}

struct KeyClearing {
  HeadRows dk;
  HeadRows dv;
  int heads;
  int keys;
  const int* lengths;
};

__device__ void ClearRows(const HeadRows& rows, int example, int head, int begin, int end) {
  uint16_t* const first = rows.data + example * rows.example_stride + head * rows.head_stride;
  for (int64_t i = threadIdx.x; i < int64_t{end - begin} * rows.width; i += kSurveyThreads) {
    first[(begin + i / rows.width) * rows.position_stride + i % rows.width] = 0;
  }
}

// A block for each cell of keys of each head.
__global__ void __launch_bounds__(kSurveyThreads) ClearKeys(const KeyClearing clearing) {
  const int cells = CellsAlong(clearing.keys);
  const int cell = static_cast<int>(blockIdx.x) % cells;
  const int head = static_cast<int>(blockIdx.x) / cells % clearing.heads;
  const int example = static_cast<int>(blockIdx.x) / cells / clearing.heads;
  const int begin = max(cell * kCellSide, clearing.lengths[example]);
  const int end = min((cell + 1) * kCellSide, clearing.keys);
  ClearRows(clearing.dk, example, head, begin, end);
  ClearRows(clearing.dv, example, head, begin, end);
}

}  // namespace

cudaError_t LaunchKeyClearing(const FlashAttention& attention, const int* key_lengths,
                              cudaStream_t stream) {
  const int keys = attention.mask.keys;
  return LaunchKernel(ClearKeys, attention.examples * attention.key_heads * CellsAlong(keys),
                      kSurveyThreads, stream,
                      {attention.dk, attention.dv, attention.key_heads, keys, key_lengths});
}

cudaError_t LaunchPaddingSurvey(const PaddingSurvey& survey, cudaStream_t stream) {
  return LaunchKernel(SurveyPadding, 1, kSurveyThreads, stream, survey);
}

cudaError_t LaunchMaskSurvey(const ScoreMask& mask, cudaStream_t stream) {
  return LaunchKernel(SurveyMask, mask.examples * mask.heads * CellsAlong(mask.queries),
                      kSurveyThreads, stream, {mask, AreAligned(mask.bias)});
}

}  // namespace pipeshard::cuda
