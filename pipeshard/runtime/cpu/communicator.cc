#include "pipeshard/runtime/cpu/communicator.h"

#include "pipeshard/base/check.h"
#include "pipeshard/base/numeric.h"
#include "pipeshard/runtime/cpu/all_reduce.h"
#include "pipeshard/runtime/cpu/exchange.h"

namespace pipeshard {

CpuCommunicator::CpuCommunicator(Peers peers, const CommunicatorOptions& options)
    : options_(options), peers_(std::move(peers)) {}

std::unique_ptr<Operation> CpuCommunicator::Prepare(absl::Span<const Collective> batch) {
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (const Collective& entry : batch) {
    const size_t bytes = entry.count * SizeOf(entry.dtype);
    if (entry.kind == Collective::Kind::kSend) {
      sends.push_back({entry.peer, {const_cast<std::byte*>(entry.input), bytes}});
    } else if (entry.kind == Collective::Kind::kReceive) {
      receives.push_back({entry.peer, {entry.output, bytes}});
    } else {
      PIPESHARD_CHECK(entry.kind == Collective::Kind::kAllReduce && batch.size() == 1);
      if (staging_.empty()) staging_.resize(CeilDiv(options_.chunk_bytes, sizeof(float)));
      return PrepareCpuAllReduce(
          peers_, absl::MakeSpan(reinterpret_cast<float*>(entry.output), entry.count),
          entry.input == entry.output, absl::MakeSpan(staging_), options_.small_bytes);
    }
  }
  return std::make_unique<Exchange>(peers_, sends, receives);
}

}  // namespace pipeshard
