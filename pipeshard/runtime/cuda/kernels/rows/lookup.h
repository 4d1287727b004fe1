// Lookups by index, and their gradient.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "pipeshard/runtime/cuda/kernels/fault.h"
#include "pipeshard/runtime/cuda/kernels/floats.h"

namespace pipeshard::cuda {

// Pairs each of rows[groups,count,width] with an entry of table[tables,held,width], by
// indices[lists,count]. `tables` and `lists` are 1 or `groups`.
struct Lookup {
  Floats rows;
  Floats table;
  const int64_t* indices = nullptr;
  int64_t groups = 0;
  int64_t count = 0;
  int64_t width = 0;
  int64_t tables = 0;
  int64_t held = 0;
  int64_t lists = 0;
  int64_t tile_begin = 0;
  int64_t length = 0;  // Of all tiles.
  bool wrap_negative = false;
  FaultReporter fault;
};

// Rows and a table of one type may hold any: `element_bytes` is the size of the rows' elements.
cudaError_t LaunchGather(const Lookup& lookup, int64_t element_bytes, cudaStream_t stream);

// What CUB needs on the current device to sort that lookup's rows.
cudaError_t MeasureSortSpace(const Lookup& lookup, size_t* bytes);

// Adds the rows to the table, which is float32, in a fixed order. CudaScatterScratch lays out the
// scratch.
cudaError_t LaunchScatterAdd(const Lookup& lookup, std::byte* scratch, cudaStream_t stream);

}  // namespace pipeshard::cuda
