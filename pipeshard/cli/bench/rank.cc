#include "pipeshard/cli/bench/rank.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "pipeshard/base/status.h"
#include "pipeshard/base/stopwatch.h"
#include "pipeshard/base/tensor.h"
#include "pipeshard/runtime/collectives.h"

namespace pipeshard::cli {
namespace {

constexpr int kRoot = 0;
// Test values repeat after this many elements. It is prime, so that a misplaced piece shows, and
// every type holds the numbers below it exactly.
constexpr int64_t kPeriod = 251;

bool IsInPlace(BenchOp op) { return op == BenchOp::kAllReduce || op == BenchOp::kBroadcast; }

bool Reduces(BenchOp op) {
  return op == BenchOp::kReduce || op == BenchOp::kAllReduce || op == BenchOp::kReduceScatter;
}

bool DividesInput(BenchOp op) {
  return op == BenchOp::kReduceScatter || op == BenchOp::kScatter || op == BenchOp::kAllToAll;
}

// Calls visit(piece, pattern) for each period of `part`.
template <typename Visit>
void ForEachPeriod(absl::Span<std::byte> part, const Tensor& pattern, Visit visit) {
  for (size_t start = 0; start < part.size(); start += pattern.bytes().size()) {
    visit(part.subspan(start, pattern.bytes().size()), pattern.bytes().data());
  }
}

class RankBench {
 public:
  RankBench(const BenchFlags& flags, int64_t bytes, collectives::Communicator& communicator)
      : flags_(flags),
        bytes_(bytes),
        communicator_(communicator),
        rank_(communicator.rank()),
        ranks_(communicator.size()),
        parts_(PartsOf(flags, rank_)),
        inputs_(flags.count),
        outputs_(flags.count) {
    for (Buffer& input : inputs_) input.resize(parts_.input * bytes);
    for (Buffer& output : outputs_) output.resize(parts_.output * bytes);
  }

  // One timed call: every operation is issued and waited for.
  absl::Status Call() {
    if (flags_.coalesce) return Batch(0, flags_.count).Synchronize();
    for (int index = 0; index < flags_.count; ++index) RETURN_IF_ERROR(CallOne(index));
    return absl::OkStatus();
  }

  absl::Status CallAndCheck() {
    Clear();
    for (int index = 0; index < flags_.count; ++index) Fill(index);
    RETURN_IF_ERROR(Call());
    for (int index = 0; index < flags_.count; ++index) RETURN_IF_ERROR(Check(index));
    return absl::OkStatus();
  }

  // Zeros stay finite however often they are summed in place.
  void Clear() {
    for (Buffer& buffer : inputs_) std::ranges::fill(buffer, std::byte{0});
    for (Buffer& buffer : outputs_) std::ranges::fill(buffer, std::byte{0});
  }

 private:
  using Buffer = std::vector<std::byte>;

  Buffer& OutputOf(int index) { return IsInPlace(flags_.op) ? inputs_[index] : outputs_[index]; }
  int previous() const { return (rank_ + ranks_ - 1) % ranks_; }

  absl::Status CallOne(int index) {
    if (flags_.op == BenchOp::kBarrier) return communicator_.Barrier();
    if (flags_.op == BenchOp::kSendReceive) return Batch(index, index + 1).Synchronize();
    return Issue(index).Synchronize();
  }

  collectives::Work Batch(int begin, int end) {
    return communicator_.Coalesce([&] {
      for (int index = begin; index < end; ++index) static_cast<void>(Issue(index));
    });
  }

  collectives::Work Issue(int index) {
    const auto elements = [&](Buffer& buffer) { return std::ssize(buffer) / element_bytes_; };
    const collectives::Input input(flags_.dtype, inputs_[index].data(), elements(inputs_[index]));
    const collectives::Output output(flags_.dtype, OutputOf(index).data(),
                                     elements(OutputOf(index)));
    switch (flags_.op) {
      case BenchOp::kSendReceive:
        static_cast<void>(communicator_.Send(input, (rank_ + 1) % ranks_));
        return communicator_.Receive(output, previous());
      case BenchOp::kBroadcast:
        return communicator_.Broadcast(input, output, kRoot);
      case BenchOp::kReduce:
        return communicator_.Reduce(input, output, kRoot);
      case BenchOp::kAllReduce:
        return communicator_.AllReduce(input, output);
      case BenchOp::kAllGather:
        return communicator_.AllGather(input, output);
      case BenchOp::kReduceScatter:
        return communicator_.ReduceScatter(input, output);
      case BenchOp::kGather:
        return communicator_.Gather(input, output, kRoot);
      case BenchOp::kScatter:
        return communicator_.Scatter(input, output, kRoot);
      default:
        return communicator_.AllToAll(input, output);
    }
  }

  // An element of a part of a rank's input; never 0 unless it is summed. At most 16 ranks add
  // something to a sum, and less than 16 each, so that it is exact in every type.
  int64_t Value(int index, int source, int part, int64_t element) const {
    const int64_t mixed = element + int64_t{3} * index + int64_t{7} * source + int64_t{31} * part;
    if (!Reduces(flags_.op)) return 1 + mixed % kPeriod;
    return (element + source) % ranks_ < 16 ? 1 + mixed % 15 : 0;
  }

  // One period of the sum of that part over the ranks from `first` up to `last`.
  Tensor Pattern(int index, int first, int last, int part) const {
    const int64_t length = std::min(kPeriod, bytes_ / element_bytes_);
    std::vector<int64_t> values(length);
    for (int source = first; source <= last; ++source) {
      for (int64_t at = 0; at < length; ++at) values[at] += Value(index, source, part, at);
    }
    return Tensor::Integers({length}, values).As(flags_.dtype);
  }

  Tensor Expected(int index, int part) const {
    const int own_part = DividesInput(flags_.op) ? rank_ : 0;
    if (Reduces(flags_.op)) return Pattern(index, 0, ranks_ - 1, own_part);
    int source = part;
    if (flags_.op == BenchOp::kSendReceive) source = previous();
    if (flags_.op == BenchOp::kBroadcast || flags_.op == BenchOp::kScatter) source = kRoot;
    return Pattern(index, source, source, own_part);
  }

  void Fill(int index) {
    for (int part = 0; part < parts_.input; ++part) {
      ForEachPeriod(absl::MakeSpan(inputs_[index]).subspan(part * bytes_, bytes_),
                    Pattern(index, rank_, rank_, part), [](auto piece, const std::byte* pattern) {
                      std::memcpy(piece.data(), pattern, piece.size());
                    });
    }
  }

  absl::Status Check(int index) {
    const absl::Span<std::byte> output = absl::MakeSpan(OutputOf(index));
    for (int part = 0; part * bytes_ < std::ssize(output); ++part) {
      bool is_right = true;
      ForEachPeriod(output.subspan(part * bytes_, bytes_), Expected(index, part),
                    [&](auto piece, const std::byte* pattern) {
                      is_right &= std::memcmp(piece.data(), pattern, piece.size()) == 0;
                    });
      if (is_right) continue;
      return absl::InternalError(absl::StrCat("operation ", index, " left wrong values in part ",
                                              part, " of the output of rank ", rank_));
    }
    return absl::OkStatus();
  }

  const BenchFlags& flags_;
  const int64_t bytes_;
  const int64_t element_bytes_ = SizeOf(flags_.dtype);
  collectives::Communicator& communicator_;
  const int rank_;
  const int ranks_;
  const BenchParts parts_;
  std::vector<Buffer> inputs_;  // Both by operation.
  std::vector<Buffer> outputs_;
};

}  // namespace

BenchParts PartsOf(const BenchFlags& flags, int rank) {
  const int all = flags.ranks();
  const int is_root = rank == kRoot ? 1 : 0;
  switch (flags.op) {
    case BenchOp::kSendReceive:
      return {1, 1};
    case BenchOp::kBroadcast:
    case BenchOp::kAllReduce:
      return {1, 0};
    case BenchOp::kReduce:
      return {1, is_root};
    case BenchOp::kAllGather:
      return {1, all};
    case BenchOp::kReduceScatter:
      return {all, 1};
    case BenchOp::kGather:
      return {1, is_root * all};
    case BenchOp::kScatter:
      return {is_root * all, 1};
    case BenchOp::kAllToAll:
      return {all, all};
    default:
      return {0, 0};
  }
}

int Repetitions(const BenchFlags& flags, int64_t bytes) {
  constexpr int kFewest = 20;
  constexpr int kMost = 500;
  if (bytes > (int64_t{1} << 20) / flags.count) return kFewest;
  return std::max(kFewest, kMost / flags.count);
}

absl::StatusOr<double> TimeOnRank(const BenchFlags& flags, int64_t bytes,
                                  collectives::Communicator& communicator) {
  RankBench bench(flags, bytes, communicator);
  RETURN_IF_ERROR(bench.CallAndCheck());
  bench.Clear();
  RETURN_IF_ERROR(communicator.Barrier());
  std::vector<double> seconds(Repetitions(flags, bytes));
  for (double& elapsed : seconds) {
    const Stopwatch stopwatch;
    RETURN_IF_ERROR(bench.Call());
    elapsed = stopwatch.seconds();
  }
  // A rank that is done must not take a core or memory bandwidth from one that is still timed.
  RETURN_IF_ERROR(communicator.Barrier());
  RETURN_IF_ERROR(bench.CallAndCheck());
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2];
}

}  // namespace pipeshard::cli
