// cuDNN's average poolings.
#include <algorithm>

#include "tests/runtime/cuda/standin/cudnn_objects.h"

struct cudnnPoolingStruct : pipeshard::standin::CudnnWindow {
  std::array<int, 2> size = {};
  bool counts_padding = false;
};

namespace pipeshard::standin {
namespace {

std::vector<int64_t> ElementsOf(const cudnnPoolingStruct& window, const cudnnTensorStruct& x,
                                int plane, int p, int q) {
  std::vector<int64_t> elements;
  for (int r = 0; r < window.size[0]; ++r) {
    for (int s = 0; s < window.size[1]; ++s) {
      const int row = window.Source(0, p, r);
      const int column = window.Source(1, q, s);
      if (x.Has(row, column)) elements.push_back(x.At(0, plane, row, column));
    }
  }
  return elements;
}

// Forward, `source` is x. Otherwise it is y's gradient.
void Average(const cudnnPoolingStruct& window, const cudnnTensorStruct& x,
             const cudnnTensorStruct& y, bool is_forward, const float* source, double* sums) {
  for (int at = 0; at < y.size(); ++at) {
    const int line = at / y.sides[1];
    const std::vector<int64_t> elements =
        ElementsOf(window, x, line / y.sides[0], line % y.sides[0], at % y.sides[1]);
    const double count = window.counts_padding ? window.size[0] * window.size[1] : elements.size();
    for (const int64_t element : elements) {
      sums[is_forward ? at : element] += source[is_forward ? element : at] / count;
    }
  }
}

}  // namespace
}  // namespace pipeshard::standin

namespace standin = pipeshard::standin;

cudnnStatus_t cudnnCreatePoolingDescriptor(cudnnPoolingDescriptor_t* window) {
  *window = new cudnnPoolingStruct;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyPoolingDescriptor(cudnnPoolingDescriptor_t window) {
  delete window;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetPooling2dDescriptor(cudnnPoolingDescriptor_t window, cudnnPoolingMode_t mode,
                                          cudnnNanPropagation_t /*of_maxima*/, int height,
                                          int width, int pad_h, int pad_w, int u, int v) {
  const bool counts_padding = mode == CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING;
  if (std::min({height, width, u, v}) <= 0 || std::min(pad_h, pad_w) < 0) {
    return CUDNN_STATUS_BAD_PARAM;
  }
  if (!counts_padding && mode != CUDNN_POOLING_AVERAGE_COUNT_EXCLUDE_PADDING) {
    return CUDNN_STATUS_NOT_SUPPORTED;
  }
  *window = {{{pad_h, pad_w}, {u, v}}, {height, width}, counts_padding};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnPoolingForward(cudnnHandle_t handle, cudnnPoolingDescriptor_t window,
                                  const void* alpha, cudnnTensorDescriptor_t x, const void* x_data,
                                  const void* beta, cudnnTensorDescriptor_t y, void* y_data) {
  if (x->c != y->c || !window->Fits(*x, window->size, *y)) return CUDNN_STATUS_BAD_PARAM;
  return standin::EnqueueCudnn(
      handle, "cudnnPoolingForward", {standin::Reading(*x, x_data)}, alpha, beta, *y, y_data,
      std::bind_front(standin::Average, *window, *x, *y, true, static_cast<const float*>(x_data)));
}

cudnnStatus_t cudnnPoolingBackward(cudnnHandle_t handle, cudnnPoolingDescriptor_t window,
                                   const void* alpha, cudnnTensorDescriptor_t y, const void* y_data,
                                   cudnnTensorDescriptor_t dy, const void* dy_data,
                                   cudnnTensorDescriptor_t x, const void* x_data, const void* beta,
                                   cudnnTensorDescriptor_t dx, void* dx_data) {
  if (*x != *dx || *y != *dy || x->c != y->c || !window->Fits(*x, window->size, *y)) {
    return CUDNN_STATUS_BAD_PARAM;
  }
  return standin::EnqueueCudnn(
      handle, "cudnnPoolingBackward",
      {standin::Reading(*y, y_data), standin::Reading(*dy, dy_data), standin::Reading(*x, x_data)},
      alpha, beta, *dx, dx_data,
      std::bind_front(standin::Average, *window, *x, *y, false,
                      static_cast<const float*>(dy_data)));
}
