// Predicted costs of any run of a chain's links. They come from the ops' own rules and the
// cluster's description; nothing is measured.
#pragma once

#include <cstdint>
#include <vector>

#include "pipeshard/compiler/search/chain.h"
#include "pipeshard/mesh/cluster.h"

namespace pipeshard {

// Every cost is affine in the number of rows that a device has.
struct RowCost {
  double At(int64_t rows) const { return fixed + per_row * static_cast<double>(rows); }
  void Add(const RowCost& other, double times = 1) {
    fixed += times * other.fixed;
    per_row += times * other.per_row;
  }

  double fixed = 0;
  double per_row = 0;
};

class ChainCosts {
 public:
  ChainCosts(const Module& module, const Chain& chain, int64_t batch, const DeviceSpec& device);

  int size() const { return static_cast<int>(before_.size()) - 1; }

  double ForwardSeconds(Interval links, int64_t rows) const;
  double BackwardSeconds(Interval links, int64_t rows) const;
  double GradientBytes(Interval links) const;
  // What crosses a cut just before `link`, one way.
  double CrossingBytes(int link, int64_t rows) const { return before_[link].crossing.At(rows); }

 private:
  // Sums over the links before one.
  struct Totals {
    RowCost forward;
    RowCost backward;
    RowCost crossing;
    double gradient_bytes = 0;
  };

  void AddCrossings(const Module& module, const Chain& chain, int64_t batch);

  std::vector<Totals> before_;
};

inline double TransferSeconds(const Link& link, double bytes) {
  return link.latency_seconds + bytes / link.bytes_per_second;
}

}  // namespace pipeshard
