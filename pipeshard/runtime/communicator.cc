#include "pipeshard/runtime/communicator.h"

#include "pipeshard/base/status.h"

namespace pipeshard {
namespace {

absl::StatusOr<std::vector<int64_t>> BytesOfParts(absl::Span<const int64_t> counts,
                                                  int64_t row_bytes, int64_t free_rows) {
  std::vector<int64_t> bytes;
  for (const int64_t rows : counts) {
    if (rows < 0 || rows > free_rows)
      return InvalidArgument("an all-to-all has a part of ", rows, " rows, and room for ",
                             free_rows);
    free_rows -= rows;
    bytes.push_back(rows * row_bytes);
  }
  return bytes;
}

}  // namespace

absl::StatusOr<Collective> CountedAllToAll::With(
    absl::Span<const int64_t> sent_and_received) const {
  const size_t ranks = sent_and_received.size() / 2;
  std::pair parts(sent_and_received.first(ranks), sent_and_received.last(ranks));
  if (returns) std::swap(parts.first, parts.second);
  Collective collective = {.kind = Collective::Kind::kAllToAll, .input = input, .output = output};
  ASSIGN_OR_RETURN(collective.counts, BytesOfParts(parts.first, row_bytes, input_rows));
  ASSIGN_OR_RETURN(collective.output_counts, BytesOfParts(parts.second, row_bytes, output_rows));
  return collective;
}

}  // namespace pipeshard
