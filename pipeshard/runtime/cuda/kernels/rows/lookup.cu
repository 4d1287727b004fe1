#include "pipeshard/runtime/cuda/kernels/rows/lookup.h"

#include <cub/device/device_radix_sort.cuh>

#include "pipeshard/plan/backends/cuda_row_scratch.h"
#include "pipeshard/runtime/cuda/kernels/rows/grids.cuh"

namespace pipeshard::cuda {
namespace {

using SortList = cub::DoubleBuffer<uint64_t>;

// Entries are numbered through the tables. The number after the last stands for an entry of
// another tile, or for one that is out of range.
__host__ __device__ int64_t Elsewhere(const Lookup& lookup) { return lookup.tables * lookup.held; }

__host__ __device__ int64_t RowsOf(const Lookup& lookup) { return lookup.groups * lookup.count; }

__device__ int64_t EntryOf(const Lookup& lookup, int64_t row) {
  const int64_t group = lookup.groups == 1 ? 0 : row / lookup.count;
  const int64_t index = lookup.indices[lookup.lists == 1 ? row - group * lookup.count : row];
  if (index < (lookup.wrap_negative ? -lookup.length : 0) || index >= lookup.length) {
    Report(lookup.fault, index);
    return Elsewhere(lookup);
  }
  const int64_t entry = (index < 0 ? index + lookup.length : index) - lookup.tile_begin;
  if (entry < 0 || entry >= lookup.held) return Elsewhere(lookup);
  return lookup.tables == 1 ? entry : group * lookup.held + entry;
}

// The width is in units.
template <typename Unit>
__global__ void CopyRows(Lookup lookup) {
  ForEachItem(RowsOf(lookup) * lookup.width, [&](int64_t item) {
    const int64_t entry = EntryOf(lookup, item / lookup.width);
    Unit unit = {};
    if (entry != Elsewhere(lookup)) {
      unit =
          static_cast<const Unit*>(lookup.table.data)[entry * lookup.width + item % lookup.width];
    }
    static_cast<Unit*>(lookup.rows.data)[item] = unit;
  });
}

template <typename Unit>
bool IsMadeOf(const Lookup& lookup, int64_t row_bytes) {
  return (reinterpret_cast<uintptr_t>(lookup.rows.data) |
          reinterpret_cast<uintptr_t>(lookup.table.data) | row_bytes) %
             sizeof(Unit) ==
         0;
}

template <typename Unit>
cudaError_t LaunchCopy(Lookup lookup, int64_t row_bytes, cudaStream_t stream) {
  lookup.width = row_bytes / sizeof(Unit);
  return LaunchForItems(CopyRows<Unit>, RowsOf(lookup) * lookup.width, stream, lookup);
}

bool IsWide(const Lookup& lookup) {
  return lookup.width % kWide == 0 && AreAligned(lookup.rows, lookup.table);
}

// Shares out a matrix of that many rows, and calls `visit(row, column)` for each of its packs.
template <int kCount, typename Visit>
__device__ __forceinline__ void ForEachPackOf(int64_t rows, int64_t width, const Visit& visit) {
  const int64_t packs = width / kCount;
  ForEachItem(rows * packs, [&](int64_t item) { visit(item / packs, item % packs * kCount); });
}

template <int kCount>
__global__ void ConvertRows(Lookup lookup) {
  using At = PackAt<kCount>;
  ForEachPackOf<kCount>(RowsOf(lookup), lookup.width, [&](int64_t row, int64_t column) {
    const int64_t entry = EntryOf(lookup, row);
    Pack<kCount> pack = {};
    if (entry != Elsewhere(lookup)) pack = Load(lookup.table, At{entry * lookup.width + column});
    Store(lookup.rows, At{row * lookup.width + column}, pack);
  });
}

// Two lists of the same order, which is that of the entries once they are sorted.
struct Scatter : Lookup {
  uint64_t* entries;
  uint64_t* sources;  // Numbers of rows.
  Floats run_sums;
};

__global__ void ListEntries(Scatter scatter) {
  ForEachItem(RowsOf(scatter), [&](int64_t row) {
    scatter.entries[row] = EntryOf(scatter, row);
    scatter.sources[row] = row;
  });
}

__device__ int64_t EntryAt(const Scatter& scatter, int64_t place) {
  return static_cast<int64_t>(scatter.entries[place]);
}

__device__ bool BeginsRun(const Scatter& scatter, int64_t place) {
  const int64_t last = place + kCudaScatterRun - 1;
  return place % kCudaScatterRun == 0 && last < RowsOf(scatter) &&
         EntryAt(scatter, last) == EntryAt(scatter, place);
}

template <int kCount>
__device__ void AddPack(Floats from, int64_t index, Pack<kCount>& sums) {
  sums += Load(from, PackAt<kCount>{index});
}

template <int kCount>
__device__ void AddRow(const Scatter& scatter, int64_t place, int64_t column, Pack<kCount>& sums) {
  AddPack(scatter.rows, static_cast<int64_t>(scatter.sources[place]) * scatter.width + column,
          sums);
}

// Without this pass, one thread would add every row of an entry that most rows have.
template <int kCount>
__global__ void SumRuns(Scatter scatter) {
  const int64_t runs = RowsOf(scatter) / kCudaScatterRun;
  ForEachPackOf<kCount>(runs, scatter.width, [&](int64_t run, int64_t column) {
    const int64_t first = run * kCudaScatterRun;
    if (!BeginsRun(scatter, first) || EntryAt(scatter, first) == Elsewhere(scatter)) return;
    Pack<kCount> sums = {};
    for (int i = 0; i < kCudaScatterRun; ++i) AddRow(scatter, first + i, column, sums);
    Store(scatter.run_sums, PackAt<kCount>{run * scatter.width + column}, sums);
  });
}

// The threads at an entry's first place add all of its rows.
template <int kCount>
__global__ void SumEntries(Scatter scatter) {
  ForEachPackOf<kCount>(RowsOf(scatter), scatter.width, [&](int64_t place, int64_t column) {
    const int64_t entry = EntryAt(scatter, place);
    if (entry == Elsewhere(scatter) || (place > 0 && EntryAt(scatter, place - 1) == entry)) return;
    Pack<kCount> sums = {};
    while (place < RowsOf(scatter) && EntryAt(scatter, place) == entry) {
      if (BeginsRun(scatter, place)) {
        AddPack(scatter.run_sums, place / kCudaScatterRun * scatter.width + column, sums);
        place += kCudaScatterRun;
      } else {
        AddRow(scatter, place++, column, sums);
      }
    }
    AddPack(scatter.table, entry * scatter.width + column, sums);
    Store(scatter.table, PackAt<kCount>{entry * scatter.width + column}, sums);
  });
}

template <int kCount>
cudaError_t LaunchSums(const Scatter& scatter, cudaStream_t stream) {
  const int64_t packs = scatter.width / kCount;
  const int64_t runs = RowsOf(scatter) / kCudaScatterRun;
  if (const cudaError_t error = LaunchForItems(SumRuns<kCount>, runs * packs, stream, scatter)) {
    return error;
  }
  return LaunchForItems(SumEntries<kCount>, RowsOf(scatter) * packs, stream, scatter);
}

// It is stable, so an entry's rows keep their order. With no space, it only sets `bytes`.
cudaError_t Sort(const Lookup& lookup, void* space, size_t& bytes, SortList& entries,
                 SortList& sources, cudaStream_t stream) {
  int bits = 1;
  while (Elsewhere(lookup) >> bits != 0) ++bits;
  return cub::DeviceRadixSort::SortPairs(space, bytes, entries, sources, RowsOf(lookup), 0, bits,
                                         stream);
}

}  // namespace

cudaError_t LaunchGather(const Lookup& lookup, int64_t element_bytes, cudaStream_t stream) {
  if (lookup.rows.is_bfloat16 != lookup.table.is_bfloat16) {
    const int64_t elements = RowsOf(lookup) * lookup.width;
    return IsWide(lookup) ? LaunchForItems(ConvertRows<kWide>, elements / kWide, stream, lookup)
                          : LaunchForItems(ConvertRows<1>, elements, stream, lookup);
  }
  const int64_t bytes = lookup.width * element_bytes;
  if (IsMadeOf<uint4>(lookup, bytes)) return LaunchCopy<uint4>(lookup, bytes, stream);
  if (IsMadeOf<uint32_t>(lookup, bytes)) return LaunchCopy<uint32_t>(lookup, bytes, stream);
  if (IsMadeOf<uint16_t>(lookup, bytes)) return LaunchCopy<uint16_t>(lookup, bytes, stream);
  return LaunchCopy<uint8_t>(lookup, bytes, stream);
}

cudaError_t MeasureSortSpace(const Lookup& lookup, size_t* bytes) {
  SortList none(nullptr, nullptr);
  return Sort(lookup, nullptr, *bytes, none, none, nullptr);
}

cudaError_t LaunchScatterAdd(const Lookup& lookup, std::byte* scratch, cudaStream_t stream) {
  const CudaScatterScratch layout(RowsOf(lookup), lookup.width);
  const auto list = [&](int i) {
    return reinterpret_cast<uint64_t*>(scratch + i * layout.list_bytes);
  };
  SortList entries(list(0), list(1));
  SortList sources(list(2), list(3));
  Scatter scatter = {lookup, entries.Current(), sources.Current(), {scratch + layout.run_sums}};
  if (const cudaError_t error = LaunchForItems(ListEntries, RowsOf(lookup), stream, scatter)) {
    return error;
  }
  size_t bytes = layout.end - layout.sort_space;
  if (const cudaError_t error =
          Sort(lookup, scratch + layout.sort_space, bytes, entries, sources, stream)) {
    return error;
  }
  scatter.entries = entries.Current();
  scatter.sources = sources.Current();
  return IsWide(lookup) ? LaunchSums<kWide>(scatter, stream) : LaunchSums<1>(scatter, stream);
}

}  // namespace pipeshard::cuda
