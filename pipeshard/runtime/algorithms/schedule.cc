#include "pipeshard/runtime/algorithms/schedule.h"

#include <algorithm>
#include <limits>

#include "pipeshard/base/check.h"
#include "pipeshard/base/numeric.h"

namespace pipeshard {
namespace {

constexpr int64_t kWidestElement = 8;
constexpr int kMaxStagedChunks = 8;

}  // namespace

int64_t RankSchedule::StagingBytes(const CommunicatorOptions& options, int ranks) {
  const int64_t share = CeilDiv(options.chunk_bytes * std::min(ranks, kMaxStagedChunks), ranks);
  return RoundUp(share, kWidestElement) * ranks;
}

void RankSchedule::BeginSegment(int64_t bytes, int pieces) {
  const int64_t most = RoundUp(bytes, kWidestElement) * pieces;
  if (promised_bytes_ + most > segment_bytes()) Fence();
  promised_bytes_ += most;
}

std::byte* RankSchedule::Stage(int64_t bytes) {
  std::byte* const start = staging_ + staged_bytes_;
  staged_bytes_ += RoundUp(bytes, kWidestElement);
  PIPESHARD_CHECK(staged_bytes_ <= promised_bytes_);
  return start;
}

void RankSchedule::Fence() {
  for (auto& [number, round] : open_) rounds_.push_back(std::move(round));
  open_.clear();
  promised_bytes_ = staged_bytes_ = 0;
}

void RankSchedule::Copy(int phase, const Round::Copy& copy) {
  if (copy.bytes == 0 || (copy.source == copy.target && copy.divisor == 1)) return;
  At(phase, std::numeric_limits<int>::max()).copies.push_back(copy);
}

std::vector<Round> RankSchedule::Finish() {
  Fence();
  return std::move(rounds_);
}

}  // namespace pipeshard
