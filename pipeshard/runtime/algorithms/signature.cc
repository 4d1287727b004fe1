#include "pipeshard/runtime/algorithms/signature.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "pipeshard/base/numeric.h"

namespace pipeshard {
namespace {

using enum Collective::Kind;

constexpr std::array kKindNames = {"send",       "receive",    "broadcast",      "reduce",
                                   "all-reduce", "all-gather", "reduce-scatter", "gather",
                                   "scatter",    "all-to-all", "barrier"};
constexpr std::array kOpNames = {"sum", "product", "min", "max", "average", "and", "or", "xor"};

// A peer that is out of step may send anything in place of a signature.
bool IsWellFormed(const Signature& signature) {
  return signature.kind <= kBarrier && signature.dtype <= DType::kUInt32 &&
         signature.op < kOpNames.size();
}

Signature SignatureOf(const Collective& collective) {
  Signature signature = {.count = collective.count,
                         .root = HasRoot(collective.kind) ? collective.peer : 0,
                         .kind = collective.kind,
                         .dtype = collective.dtype,
                         .route = collective.route};
  if (Reduces(collective.kind)) signature.op = static_cast<uint8_t>(collective.op);
  const std::vector<int64_t>& counts = collective.counts;
  if (counts.empty()) return signature;
  if (collective.kind == kAllToAll) {
    signature.count = 0;
    signature.parts = 1;
  } else if (std::ranges::count(counts, counts[0]) == std::ssize(counts)) {
    signature.count = counts[0];
  } else {
    signature.count = std::reduce(counts.begin(), counts.end());
    for (const int64_t count : counts) signature.parts = MixBits(signature.parts + count + 1);
  }
  return signature;
}

std::string DescribeSize(const Signature& signature) {
  const absl::string_view type = NameOf(signature.dtype);
  if (signature.parts == 0) return absl::StrCat(signature.count, " ", type);
  if (signature.kind == kAllToAll) return absl::StrCat(type, " with counts");
  return absl::StrCat(signature.count, " ", type, " in unequal parts (hash ",
                      absl::Hex(signature.parts & 0xffffff), ")");
}

}  // namespace

std::vector<Signature> SignaturesOf(absl::Span<const Collective> batch) {
  std::vector<Signature> signatures;
  for (const Collective& entry : batch) {
    if (entry.kind != kSend && entry.kind != kReceive) signatures.push_back(SignatureOf(entry));
  }
  for (Signature& each : signatures) each.batch_size = static_cast<uint32_t>(signatures.size());
  return signatures;
}

Signature SignatureOfMessage(const Collective& collective, int64_t bytes) {
  return {.count = bytes / SizeOf(collective.dtype),
          .kind = collective.kind == kReceive ? kSend : collective.kind,
          .dtype = collective.dtype};
}

std::string Describe(const Signature& signature, bool sending) {
  if (!IsWellFormed(signature)) return "something else";
  std::string text(NameOf(signature.kind));
  if (signature.batch_size == 0) {
    text = absl::StrCat(signature.kind == kSend ? "" : "all-to-all with a ",
                        sending ? "send" : "receive");
  }
  if (Reduces(signature.kind)) absl::StrAppend(&text, " (", kOpNames[signature.op], ")");
  if (signature.kind != kBarrier) absl::StrAppend(&text, " of ", DescribeSize(signature));
  if (HasRoot(signature.kind)) absl::StrAppend(&text, " with root ", signature.root);
  if (signature.route == Collective::Route::kAmongGpus) absl::StrAppend(&text, " on a GPU");
  if (signature.batch_size > 1) absl::StrAppend(&text, " in a batch of ", signature.batch_size);
  return text;
}

absl::string_view NameOf(Collective::Kind kind) { return kKindNames[static_cast<size_t>(kind)]; }

bool Reduces(Collective::Kind kind) {
  return kind == kReduce || kind == kAllReduce || kind == kReduceScatter;
}

bool HasRoot(Collective::Kind kind) {
  return kind == kBroadcast || kind == kReduce || kind == kGather || kind == kScatter;
}

}  // namespace pipeshard
