#include "pipeshard/runtime/algorithms/patterns.h"

#include <algorithm>

namespace pipeshard {
namespace {

// How far round the team it is from one place to another.
int Distance(const Team& team, int from, int to) { return (to - from + team.size()) % team.size(); }

int RankAfter(const Team& team, int place, int distance) {
  return team.ranks[(place + distance + team.size()) % team.size()];
}

}  // namespace

Piece Piece::Cut(int64_t offset, int64_t most) const {
  offset = std::min(offset, bytes);
  return {source == nullptr ? nullptr : source + offset,
          target == nullptr ? nullptr : target + offset, std::min(most, bytes - offset)};
}

Piece Piece::Share(int index, int shares, DType dtype) const {
  const int64_t width = SizeOf(dtype);
  const auto start = [&](int share) { return bytes / width * share / shares * width; };
  return Cut(start(index), start(index + 1) - start(index));
}

Parts::Parts(const Collective& collective, const std::vector<int64_t>& counts, int ranks)
    : collective_(collective) {
  for (int rank = 0; rank < ranks; ++rank) {
    const int64_t count = counts.empty() ? collective.count : counts[rank];
    offsets_.push_back(offsets_.back() + count * SizeOf(collective.dtype));
    largest_ = std::max(largest_, bytes(rank));
  }
}

void Parts::ForEachSegment(RankSchedule& schedule, absl::FunctionRef<void(int64_t)> write) const {
  const int64_t share = schedule.share_bytes();
  for (int64_t offset = 0; offset < largest_; offset += share) {
    schedule.BeginSegment(std::min(share, largest_ - offset), schedule.topology().size());
    write(offset);
  }
}

void ForEachSegment(RankSchedule& schedule, const Collective& collective,
                    absl::FunctionRef<void(Piece)> write) {
  const Piece all = {collective.input, collective.output,
                     collective.count * SizeOf(collective.dtype)};
  for (int64_t offset = 0; offset < all.bytes; offset += schedule.segment_bytes()) {
    const Piece segment = all.Cut(offset, schedule.segment_bytes());
    schedule.BeginSegment(segment.bytes);
    write(segment);
  }
}

Round::Receive Reducing(int peer, Piece piece, const Collective& collective) {
  return {.peer = peer,
          .target = piece.target,
          .bytes = piece.bytes,
          .operand = piece.source,
          .dtype = collective.dtype,
          .op = collective.op == ReduceOp::kAverage ? ReduceOp::kSum : collective.op};
}

void FinishReduction(RankSchedule& schedule, int phase, Piece piece, const Collective& collective) {
  const int divisor = collective.op == ReduceOp::kAverage ? schedule.topology().size() : 1;
  schedule.Copy(phase, {piece.source, piece.target, piece.bytes, collective.dtype, divisor});
}

const std::byte* ReduceDirectly(RankSchedule& schedule, int phase, const Team& team, int owner,
                                Piece piece, const Collective& collective) {
  if (piece.bytes == 0) return piece.target;
  if (team.own != owner) {
    schedule.At(phase, Distance(team, team.own, owner))
        .sends.push_back({team.ranks[owner], piece.source, piece.bytes});
    return nullptr;
  }
  for (int step = 1; step < team.size(); ++step) {
    schedule.At(phase, step)
        .receives.push_back(Reducing(RankAfter(team, owner, -step), piece, collective));
    piece.source = piece.target;
  }
  return piece.source;
}

void SpreadDirectly(RankSchedule& schedule, int phase, const Team& team, int owner, Piece piece) {
  if (piece.bytes == 0) return;
  if (team.own != owner) {
    schedule.At(phase, 0).receives.push_back({team.ranks[owner], piece.target, piece.bytes});
    return;
  }
  for (int step = 1; step < team.size(); ++step) {
    schedule.At(phase, 0).sends.push_back(
        {RankAfter(team, owner, step), piece.source, piece.bytes});
  }
}

const std::byte* ReduceByTree(RankSchedule& schedule, int phase, const Team& team, int owner,
                              Piece piece, const Collective& collective) {
  const int distance = Distance(team, owner, team.own);
  for (int bit = 1; bit < team.size(); bit *= 2) {
    if ((distance & bit) != 0) {
      schedule.At(phase, bit)
          .sends.push_back({RankAfter(team, team.own, -bit), piece.source, piece.bytes});
      return nullptr;
    }
    if (distance + bit >= team.size()) continue;
    schedule.At(phase, bit)
        .receives.push_back(Reducing(RankAfter(team, team.own, bit), piece, collective));
    piece.source = piece.target;
  }
  return piece.source;
}

void SpreadByTree(RankSchedule& schedule, int phase, const Team& team, int owner, Piece piece) {
  const int distance = Distance(team, owner, team.own);
  for (int bit = 1; bit < team.size(); bit *= 2) {
    if (distance < bit && distance + bit < team.size()) {
      schedule.At(phase, bit)
          .sends.push_back({RankAfter(team, team.own, bit), piece.source, piece.bytes});
    } else if (distance >= bit && distance < 2 * bit) {
      schedule.At(phase, bit)
          .receives.push_back({RankAfter(team, team.own, -bit), piece.target, piece.bytes});
      piece.source = piece.target;
    }
  }
}

}  // namespace pipeshard
