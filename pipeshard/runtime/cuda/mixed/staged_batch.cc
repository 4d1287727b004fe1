#include "pipeshard/runtime/cuda/mixed/staged_batch.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "pipeshard/base/numeric.h"
#include "pipeshard/runtime/cuda/driver/check.h"

namespace pipeshard::cuda {
namespace {

using Kind = Collective::Kind;

constexpr int64_t kAreaAlignment = 64;

struct Counts {
  int64_t input = 0;
  int64_t output = 0;
};

// The elements that a rank reads and writes, without repeats.
Counts CountsOf(const Collective& collective, int rank, int ranks) {
  const int64_t count = collective.count;
  const auto sum = [&](const std::vector<int64_t>& parts) {
    return parts.empty() ? count * ranks : std::reduce(parts.begin(), parts.end());
  };
  const int64_t part = collective.counts.empty() ? count : collective.counts[rank];
  const int64_t whole = sum(collective.counts);
  const bool is_root = rank == collective.peer;
  switch (collective.kind) {
    case Kind::kSend:
      return {count, 0};
    case Kind::kReceive:
      return {0, count};
    case Kind::kBroadcast:
      return {is_root ? count : 0, count};
    case Kind::kReduce:
      return {count, is_root ? count : 0};
    case Kind::kAllReduce:
      return {count, count};
    case Kind::kAllGather:
      return {part, whole};
    case Kind::kReduceScatter:
      return {whole, part};
    case Kind::kGather:
      return {part, is_root ? whole : 0};
    case Kind::kScatter:
      return {is_root ? whole : 0, part};
    case Kind::kAllToAll:
      return {whole, sum(collective.output_counts)};
    case Kind::kBarrier:
      break;
  }
  return {};
}

absl::Status CopyRows(std::byte* target, int64_t target_stride, const std::byte* source,
                      int64_t source_stride, int64_t row_bytes, int64_t rows, cudaMemcpyKind kind,
                      cudaStream_t stream) {
  if (row_bytes == 0) return absl::OkStatus();
  const auto [least, most] = std::minmax(target_stride, source_stride);
  if (rows > 1 && least >= row_bytes && most <= std::numeric_limits<int32_t>::max()) {
    CUDA_TRY(cudaMemcpy2DAsync, target, target_stride, source, source_stride, row_bytes, rows, kind,
             stream);
    return absl::OkStatus();
  }
  for (int64_t row = 0; row < rows; ++row) {
    CUDA_TRY(cudaMemcpyAsync, target + row * target_stride, source + row * source_stride, row_bytes,
             kind, stream);
  }
  return absl::OkStatus();
}

}  // namespace

void StagedBatch::Add(const Collective& collective) {
  const Counts counts = CountsOf(collective, rank_, ranks_);
  const Area input = Reserve(collective, counts.input);
  const bool is_in_place = collective.kind == Kind::kAllReduce;
  entries_.push_back({collective, input, is_in_place ? input : Reserve(collective, counts.output)});
}

void StagedBatch::AddWithoutData(const Collective& collective) { entries_.push_back({collective}); }

StagedBatch::Area StagedBatch::Reserve(const Collective& collective, int64_t count) {
  const Area area = {.offset = bytes_, .row_bytes = count * SizeOf(collective.dtype)};
  bytes_ += RoundUp(area.row_bytes * (collective.repeats.count + 1), kAreaAlignment);
  return area;
}

std::vector<Collective> StagedBatch::OnHost(std::byte* staging) const {
  std::vector<Collective> batch;
  for (const Entry& entry : entries_) {
    Collective& collective = batch.emplace_back(entry.collective);
    collective.input = entry.input.row_bytes == 0 ? nullptr : staging + entry.input.offset;
    collective.output = entry.output.row_bytes == 0 ? nullptr : staging + entry.output.offset;
    collective.repeats.stride = std::max(entry.input.row_bytes, entry.output.row_bytes);
  }
  return batch;
}

absl::Status StagedBatch::CopyInputs(std::byte* staging, cudaStream_t stream) const {
  for (const auto& [collective, input, output] : entries_) {
    RETURN_IF_ERROR(CopyRows(staging + input.offset, input.row_bytes, collective.input,
                             collective.repeats.stride, input.row_bytes,
                             collective.repeats.count + 1, cudaMemcpyDeviceToHost, stream));
  }
  return absl::OkStatus();
}

absl::Status StagedBatch::CopyOutputs(const std::byte* staging, cudaStream_t stream) const {
  for (const auto& [collective, input, output] : entries_) {
    RETURN_IF_ERROR(CopyRows(collective.output, collective.repeats.stride, staging + output.offset,
                             output.row_bytes, output.row_bytes, collective.repeats.count + 1,
                             cudaMemcpyHostToDevice, stream));
  }
  return absl::OkStatus();
}

}  // namespace pipeshard::cuda
