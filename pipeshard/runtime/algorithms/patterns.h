// The steps that collectives are made of. Each fills one phase of a schedule, and names the members
// of a team by their place in it. This rank must be a member.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "pipeshard/runtime/algorithms/schedule.h"

namespace pipeshard {

// A run of bytes that one pattern reads from `source` and leaves in `target`.
struct Piece {
  const std::byte* source = nullptr;
  std::byte* target = nullptr;
  int64_t bytes = 0;

  // As much of that range as it has. An address that is null stays so.
  Piece Cut(int64_t offset, int64_t most) const;
  // One of `shares` nearly equal runs of whole elements.
  Piece Share(int index, int shares, DType dtype) const;
  Piece From(const std::byte* other) const { return {other, target, bytes}; }
  Piece Into(std::byte* other) const { return {source, other, bytes}; }
};

// Where the ranks' parts lie in a whole.
class Parts {
 public:
  Parts(const Collective& collective, const std::vector<int64_t>& counts, int ranks);

  int64_t bytes(int rank) const { return offsets_[rank + 1] - offsets_[rank]; }
  const std::byte* InInput(int rank) const {
    const auto& apart = collective_.input_parts;
    return apart.empty() ? collective_.input + offsets_[rank] : apart[rank];
  }
  std::byte* InOutput(int rank) const {
    const auto& apart = collective_.output_parts;
    return apart.empty() ? collective_.output + offsets_[rank] : apart[rank];
  }
  // Begins as many segments as the largest part has shares, and passes the offset of each.
  void ForEachSegment(RankSchedule& schedule, absl::FunctionRef<void(int64_t)> write) const;

 private:
  const Collective& collective_;
  std::vector<int64_t> offsets_ = {0};
  int64_t largest_ = 0;
};

// Begins each segment of a collective that has no parts.
void ForEachSegment(RankSchedule& schedule, const Collective& collective,
                    absl::FunctionRef<void(Piece)> write);

// A receive that reduces what arrives with the piece's source.
Round::Receive Reducing(int peer, Piece piece, const Collective& collective);
// Ends a reduction: moves the result into place, and divides an average.
void FinishReduction(RankSchedule& schedule, int phase, Piece piece, const Collective& collective);

// Each member sends straight to the owner, in an order that keeps all links busy when each owns a
// piece. Returns where the owner finds the result: the target or, if it is alone, the source.
const std::byte* ReduceDirectly(RankSchedule& schedule, int phase, const Team& team, int owner,
                                Piece piece, const Collective& collective);
// The owner's source goes to the target of each other member.
void SpreadDirectly(RankSchedule& schedule, int phase, const Team& team, int owner, Piece piece);

// The same two along a binomial tree. The reduction uses the target of every member.
const std::byte* ReduceByTree(RankSchedule& schedule, int phase, const Team& team, int owner,
                              Piece piece, const Collective& collective);
void SpreadByTree(RankSchedule& schedule, int phase, const Team& team, int owner, Piece piece);

}  // namespace pipeshard
