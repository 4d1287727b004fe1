#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "pipeshard/runtime/communicator.h"

namespace pipeshard {

// What two ranks must agree on about an operation, as it travels ahead of the data.
struct Signature {
  int64_t count = 0;
  uint64_t parts = 0;  // A hash of the sizes of unequal parts; otherwise 0.
  int32_t root = 0;
  uint32_t batch_size = 0;  // Collectives in the batch; 0 for a message between two ranks.
  Collective::Kind kind = Collective::Kind::kBarrier;
  DType dtype = DType::kUInt8;
  uint8_t op = 0;
  Collective::Route route = Collective::Route::kHere;
  uint8_t padding[4] = {};

  bool operator==(const Signature&) const = default;
};

// Those of a batch's collectives, without its sends and receives.
std::vector<Signature> SignaturesOf(absl::Span<const Collective> batch);
// That of a message whose size only its two ends know.
Signature SignatureOfMessage(const Collective& collective, int64_t bytes);

// Such as "all-reduce (sum) of 4 float32". `sending` is the side of a message to speak for.
std::string Describe(const Signature& signature, bool sending);
absl::string_view NameOf(Collective::Kind kind);

bool Reduces(Collective::Kind kind);
bool HasRoot(Collective::Kind kind);

}  // namespace pipeshard
