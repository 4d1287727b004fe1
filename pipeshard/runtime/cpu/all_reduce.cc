#include "pipeshard/runtime/cpu/all_reduce.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "pipeshard/base/status.h"
#include "pipeshard/runtime/cpu/exchange.h"

namespace pipeshard {
namespace {

using Floats = absl::Span<float>;

// `sum` may be `first` or `second`. Both partners of a pair must run this very code on operands in
// one order, or they could keep different NaNs.
[[gnu::noinline]] void Add(const float* first, const float* second, Floats sum) {
  float* const target = sum.data();
  const size_t count = sum.size();
#pragma omp simd
  for (size_t i = 0; i < count; ++i) target[i] = first[i] + second[i];
}

Message MessageOf(int peer, Floats values) {
  return {peer, {reinterpret_cast<std::byte*>(values.data()), values.size() * sizeof(float)}};
}

// What a rank does in one round. An empty range stands for nothing.
struct Move {
  enum class Use { kReplace, kAddAfterOwn, kAddBeforeOwn };

  int to = 0;
  Floats sent;
  int from = 0;
  Floats received;
  Use use = Use::kReplace;
};

// Recursive doubling. The ranks past the largest power of two hand their values to a partner first,
// and get the sum back last.
void AppendDoubling(int rank, int size, Floats values, std::vector<Move>& moves) {
  const int power = static_cast<int>(std::bit_floor(static_cast<unsigned>(size)));
  if (rank >= power) {
    moves.push_back({.to = rank - power, .sent = values});
    moves.push_back({.from = rank - power, .received = values});
    return;
  }
  const int extra = rank + power;
  if (extra < size) {
    moves.push_back({.from = extra, .received = values, .use = Move::Use::kAddAfterOwn});
  }
  for (int bit = 1; bit < power; bit *= 2) {
    const int peer = rank ^ bit;
    moves.push_back({peer, values, peer, values,
                     rank < peer ? Move::Use::kAddAfterOwn : Move::Use::kAddBeforeOwn});
  }
  if (extra < size) moves.push_back({.to = extra, .sent = values});
}

// Each of `size` parts goes round the ring once to be summed, and once more to be handed out.
void AppendRing(int rank, int size, Floats values, std::vector<Move>& moves) {
  const auto part = [&](int steps_back) {
    const size_t index = (rank + 2 * size - steps_back) % size;
    const size_t begin = values.size() * index / size;
    return values.subspan(begin, values.size() * (index + 1) / size - begin);
  };
  for (int step = 0; step < 2 * (size - 1); ++step) {
    moves.push_back({(rank + 1) % size, part(step), (rank + size - 1) % size, part(step + 1),
                     step < size - 1 ? Move::Use::kAddBeforeOwn : Move::Use::kReplace});
  }
}

class AllReduce final : public CpuOperation {
 public:
  AllReduce(Peers& peers, const std::vector<Move>& moves, Floats ignored, Floats staging)
      : ignored_(ignored), staging_(staging.data()) {
    rounds_.reserve(moves.size());
    for (const Move& move : moves) {
      const Floats target =
          move.use == Move::Use::kReplace ? move.received : staging.first(move.received.size());
      rounds_.push_back(
          {move, Exchange(peers, {MessageOf(move.to, move.sent)}, {MessageOf(move.from, target)})});
    }
  }

  absl::StatusOr<Step> Advance() override {
    // Adding -0 changes no value; adding +0 would change -0.
    if (!std::exchange(started_, true)) std::fill(ignored_.begin(), ignored_.end(), -0.0F);
    if (!rounds_.empty()) {
      Round& round = rounds_[next_];
      ASSIGN_OR_RETURN(const Step step, round.exchange.Advance());
      if (step != Step::kFinished) return step;
      Combine(round.move);
      if (++next_ < rounds_.size()) return Step::kMoved;
    }
    started_ = false;
    next_ = 0;
    return Step::kFinished;
  }

  bool computes() const override { return false; }

  std::string MissingRanks() const override {
    return rounds_.empty() ? "" : rounds_[next_].exchange.MissingRanks();
  }

 private:
  struct Round {
    Move move;
    Exchange exchange;
  };

  void Combine(const Move& move) const {
    if (move.use == Move::Use::kAddAfterOwn) Add(move.received.data(), staging_, move.received);
    if (move.use == Move::Use::kAddBeforeOwn) Add(staging_, move.received.data(), move.received);
  }

  std::vector<Round> rounds_;
  Floats ignored_;  // This rank's values, if they do not count.
  const float* staging_;
  size_t next_ = 0;
  bool started_ = false;
};

}  // namespace

std::unique_ptr<CpuOperation> PrepareCpuAllReduce(Peers& peers, Floats values, bool contributes,
                                                  Floats staging, int64_t small_bytes) {
  const bool is_small = std::ssize(values) * int64_t{sizeof(float)} <= small_bytes;
  // A segment is finished before the next begins, while it is still in the cache.
  const size_t segment = staging.size() * (is_small ? 1 : peers.size());
  std::vector<Move> moves;
  for (size_t begin = 0; begin < values.size(); begin += segment) {
    (is_small ? AppendDoubling : AppendRing)(peers.rank(), peers.size(),
                                             values.subspan(begin, segment), moves);
  }
  return std::make_unique<AllReduce>(peers, moves, contributes ? Floats() : values, staging);
}

}  // namespace pipeshard
