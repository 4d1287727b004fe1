// What each of NCCL's calls reads, sends and writes.
#include <cuda_fp16.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "pipeshard/base/bfloat16.h"
#include "tests/runtime/cuda/standin/nccl_state.h"

namespace pipeshard::standin {
namespace {

size_t PartBytes(const Call& call) {
  return call.signature.count * ElementBytes(call.signature.type);
}

bool Reduces(Kind kind) {
  return kind == Kind::kReduce || kind == Kind::kAllReduce || kind == Kind::kReduceScatter;
}

bool ReadsWhole(Kind kind) {
  return kind == Kind::kReduceScatter || kind == Kind::kScatter || kind == Kind::kAlltoAll;
}

bool WritesWhole(Kind kind) {
  return kind == Kind::kAllGather || kind == Kind::kGather || kind == Kind::kAlltoAll;
}

bool HasInput(const Signature& call, int rank) {
  if (call.kind == Kind::kBroadcast || call.kind == Kind::kScatter) return rank == call.root;
  return call.kind != Kind::kRecv;
}

bool HasOutput(const Signature& call, int rank) {
  if (call.kind == Kind::kReduce || call.kind == Kind::kGather) return rank == call.root;
  return call.kind != Kind::kSend;
}

// Sums and products of integers wrap, so they are done in `Wrapping`.
template <typename Value, typename Wrapping>
Value Combine(ncclRedOp_t op, Value a, Value b) {
  if (op == ncclMax) return a != a || b > a ? b : a;  // As fmax, it drops a NaN.
  if (op == ncclMin) return a != a || b < a ? b : a;
  const auto x = static_cast<Wrapping>(a);
  const auto y = static_cast<Wrapping>(b);
  return static_cast<Value>(op == ncclProd ? x * y : x + y);
}

// It rounds after each rank, as a ring does.
template <typename Stored, typename Value = Stored, typename Wrapping = Value>
void ReduceAs(const Call& call, const std::vector<Letter>& letters) {
  for (size_t offset = 0; offset < PartBytes(call); offset += sizeof(Stored)) {
    Stored total = {};
    for (const Letter& letter : letters) {
      Stored term;
      std::memcpy(static_cast<void*>(&term), letter.data.data() + offset, sizeof(term));
      total = &letter == letters.data()
                  ? term
                  : Stored(Combine<Value, Wrapping>(call.signature.op, Value(total), Value(term)));
    }
    if (call.signature.op == ncclAvg) total = Stored(Value(total) / Value(letters.size()));
    std::memcpy(static_cast<char*>(call.output) + offset, &total, sizeof(total));
  }
}

void Reduce(const Call& call, const std::vector<Letter>& letters) {
  switch (call.signature.type) {
    case ncclInt8:
      return ReduceAs<int8_t>(call, letters);
    case ncclUint8:
      return ReduceAs<uint8_t>(call, letters);
    case ncclInt32:
      return ReduceAs<int32_t, int32_t, uint32_t>(call, letters);
    case ncclUint32:
      return ReduceAs<uint32_t>(call, letters);
    case ncclInt64:
      return ReduceAs<int64_t, int64_t, uint64_t>(call, letters);
    case ncclUint64:
      return ReduceAs<uint64_t>(call, letters);
    case ncclFloat32:
      return ReduceAs<float>(call, letters);
    case ncclFloat64:
      return ReduceAs<double>(call, letters);
    case ncclFloat16:
      return ReduceAs<__half, float>(call, letters);
    case ncclBfloat16:
      return ReduceAs<BFloat16, float>(call, letters);
    default:
      Violation("the stand-in for NCCL does not reduce that type");
  }
}

}  // namespace

std::string Describe(const Signature& signature) {
  constexpr std::array kNames = {"Send",      "Recv",          "Broadcast", "Reduce",  "AllReduce",
                                 "AllGather", "ReduceScatter", "Gather",    "Scatter", "AlltoAll"};
  return absl::StrCat("nccl", kNames[static_cast<int>(signature.kind)], "(count ", signature.count,
                      ", type ", signature.type, ", op ", signature.op, ", root ", signature.root,
                      ")");
}

size_t ElementBytes(ncclDataType_t type) {
  constexpr std::array<size_t, ncclNumTypes> kBytes = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return kBytes[type];
}

std::vector<int> PeersOf(const Call& call) {
  if (call.signature.kind == Kind::kSend || call.signature.kind == Kind::kRecv) return {call.peer};
  std::vector<int> all(call.communicator->ranks);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

Access InputOf(const Call& call) {
  if (!HasInput(call.signature, call.communicator->rank)) return {};
  const int parts = ReadsWhole(call.signature.kind) ? call.communicator->ranks : 1;
  return {call.input, parts * PartBytes(call), /*writes=*/false};
}

Access OutputOf(const Call& call) {
  if (!HasOutput(call.signature, call.communicator->rank)) return {};
  const int parts = WritesWhole(call.signature.kind) ? call.communicator->ranks : 1;
  return {call.output, parts * PartBytes(call), /*writes=*/true};
}

bool HasValidOverlap(const Call& call) {
  const auto input = reinterpret_cast<uintptr_t>(call.input);
  const auto output = reinterpret_cast<uintptr_t>(call.output);
  const size_t read = InputOf(call).bytes;
  const size_t written = OutputOf(call).bytes;
  if (read == 0 || written == 0 || input + read <= output || output + written <= input) return true;
  const Kind kind = call.signature.kind;
  const size_t own = call.communicator->rank * PartBytes(call);
  return kind != Kind::kAlltoAll &&
         input + (ReadsWhole(kind) ? own : 0) == output + (WritesWhole(kind) ? own : 0);
}

std::string DataFor(const Call& call, int peer) {
  if (InputOf(call).bytes == 0) return "";
  if (call.signature.kind != Kind::kSend && !HasOutput(call.signature, peer)) return "";
  const size_t offset = ReadsWhole(call.signature.kind) ? peer * PartBytes(call) : 0;
  return {static_cast<const char*>(call.input) + offset, PartBytes(call)};
}

void WriteOutput(const Call& call, const std::vector<Letter>& letters) {
  if (OutputOf(call).bytes == 0) return;
  if (Reduces(call.signature.kind)) return Reduce(call, letters);
  char* next = static_cast<char*>(call.output);
  for (const Letter& letter : letters)
    next = std::copy(letter.data.begin(), letter.data.end(), next);
}

}  // namespace pipeshard::standin
