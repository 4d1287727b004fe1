// The time and the memory of one stage, for any run of the chain's places that it might take.
#pragma once

#include <optional>
#include <vector>

#include "pipeshard/compiler/search/schedule.h"
#include "pipeshard/compiler/sharding/search.h"

namespace pipeshard {

// How values come from one mesh to another.
struct CutLink {
  // `device_bytes` is what one device gets, and `all_bytes` what crosses.
  double Seconds(double device_bytes, double all_bytes) const;

  const Cluster* cluster = nullptr;  // Null if the two are the same.
  int hosts = 0;                     // That share the traffic between hosts, if there is any.
};

struct StageSlot {
  const ShardedChain* sharding = nullptr;
  Holding holding;
  double byte_limit = 0;   // 0 for none.
  double other_bytes = 0;  // For communicators, and for weights that other stages have too.
  CutLink from_before;
};

struct StageFit {
  Price price;             // With what is recomputed.
  int recomputed_end = 0;  // A place.
  double bytes = 0;
  double working_bytes = 0;  // Of those, the ones that stages on one mesh share.
};

class StageCosts {
 public:
  StageCosts(const Chain& chain, std::optional<Recompute> recompute);

  int end() const { return static_cast<int>(layer_of_.size()) - 1; }
  // It recomputes as few layers as it must to fit, unless that is fixed.
  StageFit Fit(const StageSlot& slot, int begin, int end) const;
  // For one microbatch, one way, into the stage that begins at `place`, if each byte goes that
  // often.
  static double TransferSeconds(const StageSlot& slot, int place, double copies = 1);

 private:
  StageFit FitWith(const StageSlot& slot, int begin, int recomputed_end, int end) const;

  std::optional<Recompute> recompute_;
  std::vector<int> layer_places_;
  std::vector<int> layer_of_;  // By place.
};

}  // namespace pipeshard
