#include <bit>

#include "pipeshard/runtime/algorithms/operations.h"
#include "pipeshard/runtime/algorithms/patterns.h"

namespace pipeshard {
namespace {

// For two ranks, doubling sends no more bytes than the other way, and saves a network's latency.
constexpr int kSmallFactorForTwoHosts = 8;

// Recursive doubling. The members past the largest power of two hand their values to a partner
// first, and get the result back last. Partners reduce in the same order, to get the same bits.
const std::byte* Double(RankSchedule& schedule, int phase, const Team& team, Piece piece,
                        const Collective& collective) {
  const int power = static_cast<int>(std::bit_floor(team.ranks.size()));
  if (team.own >= power) {
    const int partner = team.ranks[team.own - power];
    schedule.At(phase, 0).sends.push_back({partner, piece.source, piece.bytes});
    schedule.At(phase, power).receives.push_back({partner, piece.target, piece.bytes});
    return piece.target;
  }
  const int extra = team.own + power;
  if (extra < team.size()) {
    schedule.At(phase, 0).receives.push_back(Reducing(team.ranks[extra], piece, collective));
    piece.source = piece.target;
  }
  std::byte* const spare = schedule.Stage(piece.bytes);
  for (int bit = 1; bit < power; bit *= 2) {
    const int partner = team.own ^ bit;
    // The partner is still reading the source.
    std::byte* const result = piece.source == piece.target ? spare : piece.target;
    Round& round = schedule.At(phase, bit);
    round.sends.push_back({team.ranks[partner], piece.source, piece.bytes});
    round.receives.push_back(Reducing(team.ranks[partner], piece.Into(result), collective));
    round.receives.back().operand_is_first = team.own < partner;
    piece.source = result;
  }
  if (extra < team.size()) {
    schedule.At(phase, power).sends.push_back({team.ranks[extra], piece.source, piece.bytes});
  }
  return piece.source;
}

bool IsSmall(const RankSchedule& schedule, const Team& team, int64_t bytes) {
  const bool is_two_hosts = team.size() == 2 && !schedule.topology().IsOnOneHost(team);
  return bytes <= schedule.options().small_bytes * (is_two_hosts ? kSmallFactorForTwoHosts : 1);
}

// Takes phases 1 and 2. For a large piece, each member reduces one share and hands it out.
void AllReduceIn(RankSchedule& schedule, const Team& team, Piece piece,
                 const Collective& collective) {
  if (piece.bytes == 0) return;
  if (IsSmall(schedule, team, piece.bytes)) {
    const std::byte* const result = Double(schedule, 1, team, piece, collective);
    return FinishReduction(schedule, 1, piece.From(result), collective);
  }
  for (int owner = 0; owner < team.size(); ++owner) {
    const Piece share = piece.Share(owner, team.size(), collective.dtype);
    const std::byte* const result = ReduceDirectly(schedule, 1, team, owner, share, collective);
    if (owner == team.own) FinishReduction(schedule, 1, share.From(result), collective);
    SpreadDirectly(schedule, 2, team, owner, share.From(share.target));
  }
}

// Each lane is reduced at one member of each island, and only those talk to each other.
void AllReduceByIslands(RankSchedule& schedule, Piece piece, const Collective& collective) {
  const Topology& topology = schedule.topology().carriers();
  const Team& island = topology.island();
  const int lanes = piece.bytes <= schedule.options().small_bytes ? 1 : topology.smallest_island();
  for (int owner = 0; owner < lanes; ++owner) {
    const Piece lane = piece.Share(owner, lanes, collective.dtype);
    const std::byte* const partial = ReduceDirectly(schedule, 0, island, owner, lane, collective);
    if (owner == island.own) {
      AllReduceIn(schedule, topology.ProxiesOf(topology.rank()), lane.From(partial), collective);
    }
    SpreadDirectly(schedule, 3, island, owner, lane.From(lane.target));
  }
}

}  // namespace

void AddAllReduce(RankSchedule& schedule, const Collective& collective) {
  const Topology& carriers = schedule.topology().carriers();
  ForEachSegment(schedule, collective, [&](Piece segment) {
    if (carriers.all().own < 0) return;
    if (carriers.has_levels()) return AllReduceByIslands(schedule, segment, collective);
    AllReduceIn(schedule, carriers.all(), segment, collective);
  });
}

}  // namespace pipeshard
