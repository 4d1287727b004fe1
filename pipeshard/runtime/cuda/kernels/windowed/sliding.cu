#include "pipeshard/runtime/cuda/kernels/elements.cuh"
#include "pipeshard/runtime/cuda/kernels/windowed/sliding.h"

namespace pipeshard::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarp = 32;
constexpr int64_t kMostBlocks = 1 << 16;

// Past the limit, the grid's threads take turns.
template <typename Parameters>
cudaError_t LaunchThreads(void (*kernel)(Parameters), int64_t threads, cudaStream_t stream,
                          const Parameters& parameters) {
  const int64_t blocks = (threads + kThreads - 1) / kThreads;
  return LaunchKernel(kernel, dim3(blocks < kMostBlocks ? blocks : kMostBlocks), dim3(kThreads),
                      stream, parameters);
}

__device__ int64_t FirstTurn() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
__device__ int64_t GridThreads() { return int64_t{gridDim.x} * kThreads; }

struct Pixel {
  int64_t index;
  int64_t plane;
  int row;
  int column;
};

__device__ Pixel PixelAt(int64_t index, int height, int width) {
  const int64_t line = index / width;
  const int64_t plane = line / height;
  return {index, plane, static_cast<int>(line - plane * height),
          static_cast<int>(index - line * width)};
}

template <typename Visit>
__device__ void ForEachPixel(int64_t planes, int height, int width, const Visit& visit) {
  for (int64_t i = FirstTurn(); i < planes * height * width; i += GridThreads()) {
    visit(PixelAt(i, height, width));
  }
}

__device__ int Source(const SlidingAxis& axis, int position, int tap) {
  return position * axis.stride + tap * axis.dilation - axis.pad_before;
}

// The index of an element, or -1 for one in the padding.
__device__ int64_t IndexIn(int64_t plane, int row, int height, int column, int width) {
  const bool is_inside = row >= 0 && row < height && column >= 0 && column < width;
  return is_inside ? (plane * height + row) * width + column : -1;
}

// What a tap of the window at `at` reads in a plane of the input.
template <typename Window>
__device__ int64_t TapSource(const Window& p, int64_t plane, const Pixel& at, int i, int j) {
  return IndexIn(plane, Source(p.down, at.row, i), p.down.input, Source(p.along, at.column, j),
                 p.along.input);
}

// Calls `visit(position, tap)` for each window that reads that element of the input.
template <typename Visit>
__device__ void ForEachReader(const SlidingAxis& axis, int element, const Visit& visit) {
  const int padded = element + axis.pad_before;
  if (padded < 0) return;
  const int reach = (axis.size - 1) * axis.dilation;
  for (int position = min(padded / axis.stride, axis.output - 1); position >= 0; --position) {
    const int offset = padded - position * axis.stride;
    if (offset > reach) return;
    if (offset % axis.dilation == 0) visit(position, offset / axis.dilation);
  }
}

// The same in a plane, with `visit(row, column, tap)`.
template <typename Window, typename Visit>
__device__ void ForEachReader(const Window& p, const Pixel& at, const Visit& visit) {
  ForEachReader(p.down, at.row, [&](int row, int i) {
    ForEachReader(p.along, at.column,
                  [&](int column, int j) { visit(row, column, int64_t{i} * p.along.size + j); });
  });
}

__global__ void Convolve(DirectConvolution p) {
  const int64_t filters = p.groups * p.output_channels;
  ForEachPixel(p.batch * filters, p.down.output, p.along.output, [&](const Pixel& at) {
    int64_t weight = at.plane % filters * p.input_channels * p.down.size * p.along.size;
    const int64_t first = at.plane / p.output_channels * p.input_channels;
    double sum = 0;
    for (int64_t plane = first; plane < first + p.input_channels; ++plane) {
      for (int i = 0; i < p.down.size; ++i) {
        for (int j = 0; j < p.along.size; ++j, ++weight) {
          const int64_t source = TapSource(p, plane, at, i, j);
          if (source >= 0) sum += double{Load(p.x, source)} * Load(p.weights, weight);
        }
      }
    }
    Store(p.y, at.index, static_cast<float>(sum));
  });
}

__global__ void ConvolveBackToInput(DirectConvolution p) {
  const int64_t taps = int64_t{p.down.size} * p.along.size;
  const int64_t planes = p.batch * p.groups * p.input_channels;
  ForEachPixel(planes, p.down.input, p.along.input, [&](const Pixel& at) {
    const int64_t first = at.plane / p.input_channels * p.output_channels;
    double sum = 0;
    for (int64_t plane = first; plane < first + p.output_channels; ++plane) {
      const int64_t filter = plane % (p.groups * p.output_channels);
      const int64_t weights = (filter * p.input_channels + at.plane % p.input_channels) * taps;
      ForEachReader(p, at, [&](int row, int column, int64_t tap) {
        sum += double{Load(p.y, (plane * p.down.output + row) * p.along.output + column)} *
               Load(p.weights, weights + tap);
      });
    }
    Store(p.x, at.index, static_cast<float>(sum));
  });
}

// A warp for each weight.
__global__ void ConvolveBackToWeights(DirectConvolution p) {
  const int64_t filters = p.groups * p.output_channels;
  const int64_t count = filters * p.input_channels * p.down.size * p.along.size;
  const int64_t positions = int64_t{p.down.output} * p.along.output;
  const unsigned lane = threadIdx.x % kWarp;
  for (int64_t index = FirstTurn() / kWarp; index < count; index += GridThreads() / kWarp) {
    const Pixel tap = PixelAt(index, p.down.size, p.along.size);
    const int64_t filter = tap.plane / p.input_channels;
    const int64_t channel =
        filter / p.output_channels * p.input_channels + tap.plane % p.input_channels;
    double sum = 0;
    for (int64_t term = lane; term < p.batch * positions; term += kWarp) {
      const Pixel at = PixelAt(term, p.down.output, p.along.output);
      const int64_t source =
          TapSource(p, at.plane * p.groups * p.input_channels + channel, at, tap.row, tap.column);
      if (source < 0) continue;
      sum += double{Load(p.x, source)} *
             Load(p.y, (at.plane * filters + filter) * positions + term % positions);
    }
    for (int bit = kWarp / 2; bit > 0; bit /= 2) sum += __shfl_xor_sync(~0U, sum, bit);
    if (lane != 0) continue;
    if (p.accumulate) sum += Load(p.weights, index);
    Store(p.weights, index, static_cast<float>(sum));
  }
}

// As WindowAxis::TapsInside.
__device__ int64_t CountedTaps(const SlidingAxis& axis, int position, bool counts_padding) {
  const auto taps_before = [&](int index) {
    const int distance = max(index - Source(axis, position, 0), 0);
    return min((distance + axis.dilation - 1) / axis.dilation, axis.size);
  };
  return counts_padding ? taps_before(axis.input + axis.pad_after)
                        : taps_before(axis.input) - taps_before(0);
}

__device__ float Share(const PlanePooling& p, int row, int column) {
  const int64_t count =
      CountedTaps(p.down, row, p.counts_padding) * CountedTaps(p.along, column, p.counts_padding);
  return 1 / static_cast<float>(count > 0 ? count : 1);
}

struct Maximum {
  float value;
  int64_t tap;  // The first that has it; -1 for NaN.
};

__device__ Maximum MaximumAt(const PlanePooling& p, const Pixel& at) {
  Maximum best = {-INFINITY, 0};
  for (int i = 0; i < p.down.size; ++i) {
    for (int j = 0; j < p.along.size; ++j) {
      const int64_t source = TapSource(p, at.plane, at, i, j);
      const float value = source >= 0 ? p.x[source] : -INFINITY;
      if (isnan(value)) return {value, -1};
      if (value > best.value) best = {value, int64_t{i} * p.along.size + j};
    }
  }
  return best;
}

__device__ float AverageAt(const PlanePooling& p, const Pixel& at) {
  float sum = 0;
  for (int i = 0; i < p.down.size; ++i) {
    for (int j = 0; j < p.along.size; ++j) {
      const int64_t source = TapSource(p, at.plane, at, i, j);
      if (source >= 0) sum += p.x[source];
    }
  }
  return sum * Share(p, at.row, at.column);
}

__global__ void Pool(PlanePooling p) {
  ForEachPixel(p.planes, p.down.output, p.along.output, [&](const Pixel& at) {
    p.y[at.index] = p.takes_max ? MaximumAt(p, at).value : AverageAt(p, at);
  });
}

__global__ void FindWinners(PlanePooling p) {
  ForEachPixel(p.planes, p.down.output, p.along.output,
               [&](const Pixel& at) { p.winners[at.index] = MaximumAt(p, at).tap; });
}

// Each element gathers from its windows, so that no two threads add to one.
__global__ void PoolBack(PlanePooling p) {
  ForEachPixel(p.planes, p.down.input, p.along.input, [&](const Pixel& at) {
    float sum = 0;
    ForEachReader(p, at, [&](int row, int column, int64_t tap) {
      const int64_t window = (at.plane * p.down.output + row) * p.along.output + column;
      if (!p.takes_max) {
        sum += p.y[window] * Share(p, row, column);
      } else if (p.winners[window] == tap) {
        sum += p.y[window];
      }
    });
    p.dx[at.index] = sum;
  });
}

__global__ void CopyPlanes(PlaneCopy p) {
  ForEachPixel(p.planes, p.target_height, p.target_width, [&](const Pixel& at) {
    const int64_t source =
        IndexIn(at.plane, at.row - p.top, p.source_height, at.column - p.left, p.source_width);
    Store(p.target, at.index, source >= 0 ? Load(p.source, source) : 0);
  });
}

}  // namespace

cudaError_t LaunchDirectConvolution(const DirectConvolution& convolution, cudaStream_t stream) {
  const DirectConvolution& p = convolution;
  if (p.pass == ConvolutionPass::kForward) {
    const int64_t planes = p.batch * p.groups * p.output_channels;
    return LaunchThreads(Convolve, planes * p.down.output * p.along.output, stream, p);
  }
  if (p.pass == ConvolutionPass::kInputGradient) {
    const int64_t planes = p.batch * p.groups * p.input_channels;
    return LaunchThreads(ConvolveBackToInput, planes * p.down.input * p.along.input, stream, p);
  }
  const int64_t planes = p.groups * p.output_channels * p.input_channels;
  return LaunchThreads(ConvolveBackToWeights, planes * p.down.size * p.along.size * kWarp, stream,
                       p);
}

cudaError_t LaunchPooling(const PlanePooling& pooling, cudaStream_t stream) {
  const int64_t windows = pooling.planes * pooling.down.output * pooling.along.output;
  if (pooling.dx == nullptr) return LaunchThreads(Pool, windows, stream, pooling);
  if (pooling.takes_max) {
    const cudaError_t found = LaunchThreads(FindWinners, windows, stream, pooling);
    if (found != cudaSuccess) return found;
  }
  return LaunchThreads(PoolBack, pooling.planes * pooling.down.input * pooling.along.input, stream,
                       pooling);
}

cudaError_t LaunchPlaneCopy(const PlaneCopy& copy, cudaStream_t stream) {
  return LaunchThreads(CopyPlanes, copy.planes * copy.target_height * copy.target_width, stream,
                       copy);
}

}  // namespace pipeshard::cuda
