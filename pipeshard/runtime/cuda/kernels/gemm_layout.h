// How a product of row-major views looks to cuBLASLt, whose matrices are column-major. The same
// bytes are there the transposed matrix, so c = a b is computed as c' = b' a'.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard::cuda {

// A column-major matrix as it is stored. Distances are in elements.
struct GemmMatrix {
  bool transposed = false;  // Whether the product takes its transpose.
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t leading = 0;
  int64_t batch_stride = 0;
  int64_t alignment = 0;  // In bytes, of every column in every call.

  bool operator==(const GemmMatrix&) const = default;
};

// Arrays are in cuBLASLt's order: b, a, c.
struct GemmLoop {
  int64_t count = 1;
  std::array<int64_t, 3> byte_steps = {};

  bool operator==(const GemmLoop&) const = default;
};

struct GemmLayout {
  std::array<GemmMatrix, 3> matrices;
  int64_t batches = 1;          // Of one call.
  std::vector<GemmLoop> loops;  // Around the call, for the batches that have no common stride.
};

// For a[...,m,k], b[...,k,n] and a row-major c[...,m,n], none of them empty.
GemmLayout LayOutGemm(const proto::View& a, const proto::View& b, const proto::View& c);

// Whether the elements of each matrix are adjacent along `dim`, one of the last two dimensions.
bool RunsAlong(const proto::View& matrices, int dim);

}  // namespace pipeshard::cuda
