// Sorting along rows, and products that are routed to experts. No size comes back to the host.
#pragma once

#include <cuda_runtime_api.h>

#include "pipeshard/runtime/cuda/kernels/fault.h"
#include "pipeshard/runtime/cuda/kernels/floats.h"

namespace pipeshard::cuda {

// As kernel.proto's Sort. Each element counts those that come before it, up to `count`, so sorting
// a whole row takes time in the square of its width.
struct SortRows {
  Floats x;
  bool holds_integers = false;
  bool descending = false;
  int64_t rows = 0;
  int64_t width = 0;
  int64_t count = 0;
  int64_t* places = nullptr;
};

cudaError_t LaunchSort(const SortRows& sort, cudaStream_t stream);

// As kernel.proto's RoutedProduct.
struct Routed {
  struct Rows {
    Floats data;
    int64_t slots_of_a_row = 1;
  };

  Rows x;
  Rows y;
  Floats weights;
  int64_t expert_stride = 0;
  int64_t m_stride = 0;
  int64_t n_stride = 0;
  const int64_t* choices = nullptr;
  int64_t slots = 0;
  int64_t m = 0;
  int64_t n = 0;
  int64_t tile_begin = 0;
  int64_t held = 0;
  int64_t experts = 0;
  int64_t no_expert = 0;
  bool is_gradient = false;
  bool accumulate = false;
  bool is_aligned = false;  // As HasAlignedExperts.
  FaultReporter fault;

  // In scratch.
  int64_t* begins = nullptr;
  int64_t* order = nullptr;
};

// A product gives each slot a row of `y` of its own, with zeros unless its expert is held.
cudaError_t LaunchRouted(const Routed& routed, cudaStream_t stream);
// Its second half for aligned operands, once the slots are in order.
cudaError_t LaunchRoutedTiles(const Routed& routed, cudaStream_t stream);

}  // namespace pipeshard::cuda
