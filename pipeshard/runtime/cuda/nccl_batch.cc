#include "pipeshard/runtime/cuda/nccl_batch.h"

#include <algorithm>
#include <array>
#include <utility>

#include "pipeshard/base/numeric.h"
#include "pipeshard/base/status.h"

namespace pipeshard::cuda {
namespace {

using enum Collective::Kind;

// Repeats of less than this travel as one message, since each call costs microseconds.
constexpr int64_t kPackedBelowBytes = int64_t{256} << 10;
// NCCL moves aligned memory in wider words.
constexpr int64_t kStagingAlignment = 256;

absl::StatusOr<ncclDataType_t> NcclType(DType dtype) {
  switch (dtype) {
    case DType::kFloat64:
      return ncclFloat64;
    case DType::kFloat32:
      return ncclFloat32;
    case DType::kFloat16:
      return ncclFloat16;
    case DType::kBFloat16:
      return ncclBfloat16;
    case DType::kFloat8E4M3:
      return ncclFloat8e4m3;
    case DType::kFloat8E5M2:
      return ncclFloat8e5m2;
    case DType::kInt64:
      return ncclInt64;
    case DType::kInt32:
      return ncclInt32;
    case DType::kUInt32:
      return ncclUint32;
    case DType::kInt8:
      return ncclInt8;
    case DType::kUInt8:
      return ncclUint8;
    case DType::kBool:
    case DType::kInt16:
    case DType::kUInt16:
      break;
  }
  return InvalidArgument("NCCL cannot reduce ", NameOf(dtype));
}

// No plan has the ops on bits.
ncclRedOp_t NcclOp(ReduceOp op) {
  constexpr std::array kOps = {ncclSum, ncclProd, ncclMin, ncclMax, ncclAvg};
  return kOps.at(static_cast<size_t>(op));
}

bool IsMessage(const Collective& collective) {
  return collective.kind == kSend || collective.kind == kReceive;
}

int64_t BytesOf(const Collective& collective) {
  return collective.count * SizeOf(collective.dtype);
}

int64_t RowsOf(const Collective& message) { return message.repeats.count + 1; }

// The strides have no say, since the two ends must decide alike.
bool IsPacked(const Collective& message) {
  return RowsOf(message) > 1 && BytesOf(message) < kPackedBelowBytes;
}

int64_t StagedBytes(const Collective& collective, const CommunicatorSpec& spec) {
  const int64_t ranks = std::ssize(spec.members);
  if (ranks == 1) return 0;
  if (collective.kind == kBarrier) return 1;
  const int64_t bytes = BytesOf(collective);
  if (collective.kind == kAllToAll) {
    return collective.counts.empty() && collective.input == collective.output ? bytes * ranks : 0;
  }
  const bool is_gathered = IsMessage(collective) && collective.peer != spec.rank &&
                           IsPacked(collective) && collective.repeats.stride != bytes;
  return is_gathered ? bytes * RowsOf(collective) : 0;
}

// The ranks' parts of a whole, in bytes.
class Parts {
 public:
  Parts(const Collective& collective, const std::vector<int64_t>& counts, int ranks) {
    for (int rank = 0; rank < ranks; ++rank) {
      const int64_t count = counts.empty() ? collective.count : counts[rank];
      offsets_.push_back(offsets_.back() + count * SizeOf(collective.dtype));
      are_equal_ &= bytes(rank) == bytes(0);
    }
  }

  int64_t offset(int rank) const { return offsets_[rank]; }
  int64_t bytes(int rank) const { return offsets_[rank + 1] - offsets_[rank]; }
  bool are_equal() const { return are_equal_; }

 private:
  std::vector<int64_t> offsets_ = {0};
  bool are_equal_ = true;
};

// What only moves data moves it as bytes. An empty call or copy is left out.
class Lowering {
 public:
  Lowering(const CommunicatorSpec& spec, std::byte* staging)
      : spec_(spec),
        rank_(spec.rank),
        ranks_(static_cast<int>(spec.members.size())),
        staging_(staging) {}

  // Sends and receives come last, since a peer may have left theirs for its next batch.
  absl::StatusOr<NcclBatch> Lower(absl::Span<const Collective> batch) && {
    for (const Collective& collective : batch) {
      if (!IsMessage(collective)) RETURN_IF_ERROR(AddCollective(collective));
    }
    for (const Collective& collective : batch) {
      if (IsMessage(collective) && collective.peer != rank_) AddMessage(collective);
    }
    RETURN_IF_ERROR(AddMessagesToSelf(batch));
    return std::move(batch_);
  }

 private:
  absl::Status AddCollective(const Collective& given) {
    const Parts parts(given, given.counts, ranks_);
    if (ranks_ == 1) {
      if (given.kind != kBarrier) Copy({given.input, given.output, parts.bytes(0)});
    } else if (given.kind == kBarrier) {
      std::byte* const token = Stage(given);
      Call({kAllReduce, token, token, 1});
    } else if (given.kind == kBroadcast) {
      Broadcast(given.input, given.output, BytesOf(given), given.peer);
    } else if (given.kind == kAllGather) {
      AddAllGather(given, parts);
    } else if (given.kind == kGather) {
      AddGather(given, parts);
    } else if (given.kind == kScatter) {
      AddScatter(given, parts);
    } else if (given.kind == kAllToAll) {
      AddAllToAll(given, parts);
    } else {
      return AddReduction(given, parts);
    }
    return absl::OkStatus();
  }

  absl::Status AddReduction(const Collective& given, const Parts& parts) {
    ASSIGN_OR_RETURN(const ncclDataType_t type, NcclType(given.dtype));
    const auto add = [&](Collective::Kind kind, int64_t offset, int64_t bytes, int root) {
      std::byte* const output = kind == kReduce && root != rank_ ? nullptr : given.output;
      Call({kind, given.input + offset, output, bytes / SizeOf(given.dtype), root, type,
            NcclOp(given.op)});
    };
    if (given.kind != kReduceScatter) {
      add(given.kind, 0, BytesOf(given), given.peer);
    } else if (parts.are_equal()) {
      add(kReduceScatter, 0, parts.bytes(0), 0);
    } else {
      for (int root = 0; root < ranks_; ++root) {
        add(kReduce, parts.offset(root), parts.bytes(root), root);
      }
    }
    return absl::OkStatus();
  }

  void AddAllGather(const Collective& given, const Parts& parts) {
    if (parts.are_equal()) return Call({kAllGather, given.input, given.output, parts.bytes(0)});
    for (int root = 0; root < ranks_; ++root) {
      Broadcast(given.input, given.output + parts.offset(root), parts.bytes(root), root);
    }
  }

  void AddGather(const Collective& given, const Parts& parts) {
    if (rank_ != given.peer) return Send(given.input, parts.bytes(rank_), given.peer);
    Copy({given.input, given.output + parts.offset(rank_), parts.bytes(rank_)});
    for (int peer = 0; peer < ranks_; ++peer) {
      if (peer != rank_) Receive(given.output + parts.offset(peer), parts.bytes(peer), peer);
    }
  }

  void AddScatter(const Collective& given, const Parts& parts) {
    if (rank_ != given.peer) return Receive(given.output, parts.bytes(rank_), given.peer);
    Copy({given.input + parts.offset(rank_), given.output, parts.bytes(rank_)});
    for (int peer = 0; peer < ranks_; ++peer) {
      if (peer != rank_) Send(given.input + parts.offset(peer), parts.bytes(peer), peer);
    }
  }

  void AddAllToAll(const Collective& given, const Parts& sent) {
    const Parts received(given, given.output_counts, ranks_);
    Copy({given.input + sent.offset(rank_), given.output + received.offset(rank_),
          sent.bytes(rank_)});
    const std::byte* input = given.input;
    if (std::byte* const staged = Stage(given)) {
      Copy({input, staged, sent.offset(ranks_)});
      input = staged;
    }
    for (int peer = 0; peer < ranks_; ++peer) {
      if (peer == rank_) continue;
      Send(input + sent.offset(peer), sent.bytes(peer), peer);
      Receive(given.output + received.offset(peer), received.bytes(peer), peer);
    }
  }

  void AddMessage(const Collective& given) {
    const bool sends = given.kind == kSend;
    const int64_t bytes = BytesOf(given);
    const int64_t rows = RowsOf(given);
    const int64_t stride = given.repeats.stride;
    std::byte* const staged = Stage(given);
    if (staged != nullptr && sends) Copy({given.input, staged, bytes, rows, stride, bytes});
    if (staged != nullptr && !sends) {
      batch_.after.push_back({staged, given.output, bytes, rows, bytes, stride});
    }
    const int64_t calls = IsPacked(given) ? 1 : rows;
    const int64_t length = IsPacked(given) ? bytes * rows : bytes;
    for (int64_t i = 0; i < calls; ++i) {
      if (sends) {
        Send(staged != nullptr ? staged : given.input + i * stride, length, given.peer);
      } else {
        Receive(staged != nullptr ? staged : given.output + i * stride, length, given.peer);
      }
    }
  }

  absl::Status AddMessagesToSelf(absl::Span<const Collective> batch) {
    std::vector<const Collective*> sends;
    std::vector<const Collective*> receives;
    for (const Collective& given : batch) {
      if (IsMessage(given) && given.peer == rank_) {
        (given.kind == kSend ? sends : receives).push_back(&given);
      }
    }
    const auto match = [](const Collective* send, const Collective* receive) {
      return BytesOf(*send) == BytesOf(*receive) && RowsOf(*send) == RowsOf(*receive);
    };
    if (!std::ranges::equal(sends, receives, match)) {
      return InvalidArgument("what rank ", rank_, " sends itself is not what it receives");
    }
    for (size_t i = 0; i < sends.size(); ++i) {
      Copy({sends[i]->input, receives[i]->output, BytesOf(*sends[i]), RowsOf(*sends[i]),
            sends[i]->repeats.stride, receives[i]->repeats.stride});
    }
    return absl::OkStatus();
  }

  // Null if it needs no staging.
  std::byte* Stage(const Collective& given) {
    const int64_t bytes = StagedBytes(given, spec_);
    if (bytes == 0) return nullptr;
    return std::exchange(staging_, staging_ + RoundUp(bytes, kStagingAlignment));
  }

  void Broadcast(const std::byte* input, std::byte* output, int64_t bytes, int root) {
    Call({kBroadcast, root == rank_ ? input : output, output, bytes, root});
  }

  void Send(const std::byte* input, int64_t bytes, int peer) {
    Call({kSend, input, nullptr, bytes, peer});
  }

  void Receive(std::byte* output, int64_t bytes, int peer) {
    Call({kReceive, nullptr, output, bytes, peer});
  }

  void Call(const NcclCall& call) {
    if (call.count > 0) batch_.calls.push_back(call);
  }

  void Copy(const DeviceCopy& copy) {
    const bool stays = copy.source == copy.target && copy.source_stride == copy.target_stride;
    if (copy.bytes > 0 && !stays) batch_.before.push_back(copy);
  }

  const CommunicatorSpec& spec_;
  const int rank_;
  const int ranks_;
  std::byte* staging_;
  NcclBatch batch_;
};

}  // namespace

int64_t StagingBytes(absl::Span<const Collective> batch, const CommunicatorSpec& spec) {
  int64_t bytes = 0;
  for (const Collective& collective : batch) {
    bytes += RoundUp(StagedBytes(collective, spec), kStagingAlignment);
  }
  return bytes;
}

absl::StatusOr<NcclBatch> LowerBatch(absl::Span<const Collective> batch,
                                     const CommunicatorSpec& spec, std::byte* staging) {
  return Lowering(spec, staging).Lower(batch);
}

}  // namespace pipeshard::cuda
