// cuDNN's convolutions, with the algorithms that give the same bits in each run. Like a real GPU,
// it rounds the operands to TF32 unless it is told otherwise.
#include <algorithm>
#include <bit>
#include <optional>

#include "tests/runtime/cuda/standin/cudnn_objects.h"

struct cudnnConvolutionStruct : pipeshard::standin::CudnnWindow {
  int groups = 1;
  cudnnMathType_t math = CUDNN_DEFAULT_MATH;
};

namespace pipeshard::standin {
namespace {

enum Tensor { kX, kWeights, kY };

struct Problem {
  bool IsDilated() const { return window.dilations != std::array{1, 1}; }

  bool IsValid() const {
    const auto& [x, weights, y] = tensors;
    return window.Fits(x, weights.sides, y) && x.c == weights.c * window.groups &&
           y.c == weights.n && y.c % window.groups == 0;
  }

  // Calls `visit` with the indices in the three tensors of each product of one window.
  template <typename Visit>
  void ForEachTap(int n, int k, int p, int q, const Visit& visit) const {
    const auto& [x, weights, y] = tensors;
    const int first = k / (y.c / window.groups) * weights.c;
    for (int c = 0; c < weights.c; ++c) {
      for (int r = 0; r < weights.sides[0]; ++r) {
        for (int s = 0; s < weights.sides[1]; ++s) {
          const int row = window.Source(0, p, r);
          const int column = window.Source(1, q, s);
          if (!x.Has(row, column)) continue;
          visit({x.At(n, first + c, row, column), weights.At(k, c, r, s), y.At(n, k, p, q)});
        }
      }
    }
  }

  void Sum(Tensor result, const std::array<const void*, 3>& data, double* sums) const {
    const uint32_t kept_bits = window.math == CUDNN_FMA_MATH ? ~0U : ~0U << 13;
    const auto add = [&](const std::array<int64_t, 3>& at) {
      const auto factor = [&](int tensor) {
        return std::bit_cast<float>(static_cast<const uint32_t*>(data[tensor])[at[tensor]] &
                                    kept_bits);
      };
      sums[at[result]] += double{factor((result + 1) % 3)} * factor((result + 2) % 3);
    };
    const cudnnTensorStruct& y = tensors[kY];
    for (int plane = 0; plane < y.n * y.c; ++plane) {
      for (int p = 0; p < y.sides[0]; ++p) {
        for (int q = 0; q < y.sides[1]; ++q) ForEachTap(plane / y.c, plane % y.c, p, q, add);
      }
    }
  }

  std::array<cudnnTensorStruct, 3> tensors;
  cudnnConvolutionStruct window;
};

// The workspace of an algorithm, if it supports the problem. The sizes are made up.
using Need = std::optional<size_t>;

Need NeedOf(const Problem& problem, cudnnConvolutionFwdAlgo_t algorithm) {
  if (algorithm == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM) return 0;
  if (algorithm != CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM || problem.IsDilated())
    return {};
  return problem.tensors[kY].size() * sizeof(int);
}

Need NeedOf(const Problem& problem, cudnnConvolutionBwdDataAlgo_t algorithm) {
  if (algorithm != CUDNN_CONVOLUTION_BWD_DATA_ALGO_1 || problem.IsDilated()) return {};
  return problem.tensors[kX].size() * sizeof(float);
}

Need NeedOf(const Problem& problem, cudnnConvolutionBwdFilterAlgo_t algorithm) {
  if (algorithm != CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1) return {};
  return 4 * problem.tensors[kWeights].size() * sizeof(float);
}

template <typename Algorithm>
cudnnStatus_t Measure(const Problem& problem, Algorithm algorithm, size_t* bytes) {
  if (!problem.IsValid()) return CUDNN_STATUS_BAD_PARAM;
  const Need need = NeedOf(problem, algorithm);
  *bytes = need.value_or(0);
  return need ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED;
}

template <typename Algorithm>
cudnnStatus_t Run(cudnnHandle_t handle, const Problem& problem, Algorithm algorithm, Tensor result,
                  const std::array<const void*, 3>& data, Access workspace, const void* alpha,
                  const void* beta) {
  size_t needed = 0;
  const cudnnStatus_t measured = Measure(problem, algorithm, &needed);
  if (measured != CUDNN_STATUS_SUCCESS) return measured;
  if (workspace.bytes < needed) return CUDNN_STATUS_BAD_PARAM;
  std::vector<Access> accesses = {workspace};
  for (const Tensor tensor : {kX, kWeights, kY}) {
    if (tensor != result) accesses.push_back(Reading(problem.tensors[tensor], data[tensor]));
  }
  return EnqueueCudnn(handle, "a convolution of cuDNN", std::move(accesses), alpha, beta,
                      problem.tensors[result], const_cast<void*>(data[result]),
                      [=](double* sums) { problem.Sum(result, data, sums); });
}

}  // namespace
}  // namespace pipeshard::standin

namespace standin = pipeshard::standin;

cudnnStatus_t cudnnCreateConvolutionDescriptor(cudnnConvolutionDescriptor_t* window) {
  *window = new cudnnConvolutionStruct;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyConvolutionDescriptor(cudnnConvolutionDescriptor_t window) {
  delete window;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolution2dDescriptor(cudnnConvolutionDescriptor_t window, int pad_h,
                                              int pad_w, int u, int v, int dilation_h,
                                              int dilation_w, cudnnConvolutionMode_t mode,
                                              cudnnDataType_t type) {
  if (std::min(pad_h, pad_w) < 0 || std::min({u, v, dilation_h, dilation_w}) <= 0) {
    return CUDNN_STATUS_BAD_PARAM;
  }
  if (mode != CUDNN_CROSS_CORRELATION || type != CUDNN_DATA_FLOAT)
    return CUDNN_STATUS_NOT_SUPPORTED;
  window->pads = {pad_h, pad_w};
  window->strides = {u, v};
  window->dilations = {dilation_h, dilation_w};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionGroupCount(cudnnConvolutionDescriptor_t window, int groups) {
  if (groups <= 0) return CUDNN_STATUS_BAD_PARAM;
  window->groups = groups;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionMathType(cudnnConvolutionDescriptor_t window,
                                          cudnnMathType_t math) {
  window->math = math;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(
    cudnnHandle_t /*handle*/, cudnnTensorDescriptor_t x, cudnnFilterDescriptor_t w,
    cudnnConvolutionDescriptor_t window, cudnnTensorDescriptor_t y,
    cudnnConvolutionFwdAlgo_t algorithm, size_t* bytes) {
  return standin::Measure({{*x, *w, *y}, *window}, algorithm, bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(
    cudnnHandle_t /*handle*/, cudnnFilterDescriptor_t w, cudnnTensorDescriptor_t y,
    cudnnConvolutionDescriptor_t window, cudnnTensorDescriptor_t x,
    cudnnConvolutionBwdDataAlgo_t algorithm, size_t* bytes) {
  return standin::Measure({{*x, *w, *y}, *window}, algorithm, bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(
    cudnnHandle_t /*handle*/, cudnnTensorDescriptor_t x, cudnnTensorDescriptor_t y,
    cudnnConvolutionDescriptor_t window, cudnnFilterDescriptor_t w,
    cudnnConvolutionBwdFilterAlgo_t algorithm, size_t* bytes) {
  return standin::Measure({{*x, *w, *y}, *window}, algorithm, bytes);
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void* alpha,
                                      cudnnTensorDescriptor_t x, const void* x_data,
                                      cudnnFilterDescriptor_t w, const void* w_data,
                                      cudnnConvolutionDescriptor_t window,
                                      cudnnConvolutionFwdAlgo_t algorithm, void* workspace,
                                      size_t bytes, const void* beta, cudnnTensorDescriptor_t y,
                                      void* y_data) {
  return standin::Run(handle, {{*x, *w, *y}, *window}, algorithm, standin::kY,
                      {x_data, w_data, y_data}, {workspace, bytes, true}, alpha, beta);
}

cudnnStatus_t cudnnConvolutionBackwardData(cudnnHandle_t handle, const void* alpha,
                                           cudnnFilterDescriptor_t w, const void* w_data,
                                           cudnnTensorDescriptor_t y, const void* y_data,
                                           cudnnConvolutionDescriptor_t window,
                                           cudnnConvolutionBwdDataAlgo_t algorithm, void* workspace,
                                           size_t bytes, const void* beta,
                                           cudnnTensorDescriptor_t x, void* x_data) {
  return standin::Run(handle, {{*x, *w, *y}, *window}, algorithm, standin::kX,
                      {x_data, w_data, y_data}, {workspace, bytes, true}, alpha, beta);
}

cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, const void* alpha,
                                             cudnnTensorDescriptor_t x, const void* x_data,
                                             cudnnTensorDescriptor_t y, const void* y_data,
                                             cudnnConvolutionDescriptor_t window,
                                             cudnnConvolutionBwdFilterAlgo_t algorithm,
                                             void* workspace, size_t bytes, const void* beta,
                                             cudnnFilterDescriptor_t w, void* w_data) {
  return standin::Run(handle, {{*x, *w, *y}, *window}, algorithm, standin::kWeights,
                      {x_data, w_data, y_data}, {workspace, bytes, true}, alpha, beta);
}
