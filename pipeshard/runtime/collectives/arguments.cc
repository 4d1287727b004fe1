#include "pipeshard/runtime/collectives/arguments.h"

#include <cmath>
#include <numeric>

#include "pipeshard/base/status.h"
#include "pipeshard/runtime/algorithms/signature.h"
#include "pipeshard/runtime/cpu/kernels/reduction.h"

namespace pipeshard::collectives::internal {
namespace {

using enum Collective::Kind;

// More than any machine holds, and few enough that sums and products stay in range.
constexpr int64_t kMaxCount = int64_t{1} << 40;

// What an operation asks of its input or its output.
struct Need {
  bool used = true;
  int64_t count = 0;
  int64_t offset = 0;  // Of this rank's part, if it is a whole.
};

absl::Status CheckCount(int64_t count) {
  if (count >= 0 && count <= kMaxCount) return absl::OkStatus();
  return InvalidArgument("a count must lie between 0 and ", kMaxCount, ", and one is ", count);
}

absl::Status CheckCounts(const std::vector<int64_t>& counts, int size) {
  if (!counts.empty() && std::ssize(counts) != size) {
    return InvalidArgument("there are ", counts.size(), " counts for ", size, " ranks");
  }
  for (const int64_t count : counts) RETURN_IF_ERROR(CheckCount(count));
  return absl::OkStatus();
}

Need WholeOf(const std::vector<int64_t>& counts, int64_t part, int rank, int size) {
  if (counts.empty()) return {.count = part * size, .offset = part * rank};
  return {.count = std::reduce(counts.begin(), counts.end()),
          .offset = std::reduce(counts.begin(), counts.begin() + rank)};
}

// Sets the collective's count, and returns what its input and output must be.
std::pair<Need, Need> Measure(Collective& collective, int64_t input_count, int64_t output_count,
                              int rank, int size) {
  const Collective::Kind kind = collective.kind;
  const bool spreads = kind == kReceive || kind == kBroadcast || kind == kScatter;
  collective.count = spreads || kind == kReduceScatter ? output_count : input_count;
  if (kind == kAllToAll) collective.count /= size;
  const Need part = {.count =
                         collective.counts.empty() ? collective.count : collective.counts[rank]};
  const Need whole = WholeOf(collective.counts, collective.count, rank, size);
  Need input = kind == kReduceScatter || kind == kScatter ? whole : part;
  Need output = kind == kAllGather || kind == kGather ? whole : part;
  if (kind == kAllToAll) {
    input = {.count = whole.count};
    output = {.count = WholeOf(collective.output_counts, collective.count, rank, size).count};
  }
  if (kind == kSend || kind == kReceive || (HasRoot(kind) && rank != collective.peer)) {
    (spreads ? input : output).used = false;
  }
  return {input, output};
}

template <typename Void>
absl::Status CheckSide(const char* name, Elements<Void> given, const Need& need) {
  if (!need.used) return absl::OkStatus();
  if (given.count != need.count) {
    return InvalidArgument("the ", name, " has ", given.count, " elements and needs ", need.count);
  }
  if (given.data == nullptr && given.count > 0) return InvalidArgument("the ", name, " is null");
  return absl::OkStatus();
}

absl::Status CheckOverlap(const Collective& collective, const Need& input, const Need& output) {
  if (!input.used || !output.used || input.count == 0 || output.count == 0) return absl::OkStatus();
  if (!collective.input_parts.empty() || !collective.output_parts.empty()) return absl::OkStatus();
  const int64_t width = SizeOf(collective.dtype);
  const auto from = reinterpret_cast<intptr_t>(collective.input);
  const auto to = reinterpret_cast<intptr_t>(collective.output);
  if (from + input.count * width <= to || to + output.count * width <= from) {
    return absl::OkStatus();
  }
  if (!collective.output_counts.empty()) {
    return InvalidArgument("with counts, the input and the output must not overlap");
  }
  if (from + input.offset * width == to + output.offset * width) return absl::OkStatus();
  return InvalidArgument("the input and the output overlap, but not as they do in place");
}

absl::Status CheckOwnPart(const Collective& collective, int rank) {
  if (collective.kind != kAllToAll) return absl::OkStatus();
  if (collective.counts.size() != collective.output_counts.size()) {
    return InvalidArgument("give counts for both the input and the output, or for neither");
  }
  if (!collective.counts.empty() && collective.counts[rank] != collective.output_counts[rank]) {
    return InvalidArgument("rank ", rank, " sends itself ", collective.counts[rank],
                           " elements and expects ", collective.output_counts[rank]);
  }
  return absl::OkStatus();
}

absl::Status CheckTypeAndOp(const Collective& collective) {
  if (collective.dtype > DType::kUInt32) return InvalidArgument("there is no such type");
  if (collective.op > ReduceOp::kXor) return InvalidArgument("there is no such reduce op");
  if (!Reduces(collective.kind)) return absl::OkStatus();
  const DType dtype = collective.dtype;
  if (!IsReducible(dtype)) {
    return InvalidArgument("cannot reduce ", NameOf(dtype),
                           "; use a float of 16 bits or more, a signed integer, uint8 or bool");
  }
  if (collective.op >= ReduceOp::kAnd && IsFloat(dtype))
    return InvalidArgument("cannot combine the bits of ", NameOf(dtype));
  if (collective.op == ReduceOp::kAverage && dtype == DType::kBool)
    return InvalidArgument("cannot average bool");
  return absl::OkStatus();
}

}  // namespace

absl::Status Complete(Collective& collective, Input input, Output output,
                      const CommunicatorSpec& spec) {
  const int size = static_cast<int>(spec.members.size());
  if (collective.peer < 0 || collective.peer >= size) {
    return InvalidArgument("there is no rank ", collective.peer, " among ", size);
  }
  RETURN_IF_ERROR(CheckCount(input.count));
  RETURN_IF_ERROR(CheckCount(output.count));
  RETURN_IF_ERROR(CheckCounts(collective.counts, size));
  RETURN_IF_ERROR(CheckCounts(collective.output_counts, size));
  RETURN_IF_ERROR(CheckOwnPart(collective, spec.rank));
  const auto [from, to] = Measure(collective, input.count, output.count, spec.rank, size);
  collective.dtype = from.used && (input.count > 0 || !to.used) ? input.dtype : output.dtype;
  RETURN_IF_ERROR(CheckTypeAndOp(collective));
  RETURN_IF_ERROR(CheckSide("input", input, from));
  RETURN_IF_ERROR(CheckSide("output", output, to));
  if (to.used && output.count > 0 && output.dtype != collective.dtype) {
    return InvalidArgument("the output must be ", NameOf(collective.dtype), ", like the input");
  }
  if (from.used) collective.input = static_cast<const std::byte*>(input.data);
  if (to.used) collective.output = static_cast<std::byte*>(output.data);
  return CheckOverlap(collective, from, to);
}

absl::Status CheckTimeout(double seconds) {
  if (std::isfinite(seconds) && seconds > 0) return absl::OkStatus();
  return InvalidArgument("the timeout must be a positive number of seconds, not ", seconds);
}

}  // namespace pipeshard::collectives::internal
