// The block sizes of the CPU kernels, and the working memory that follows from them.
#pragma once

#include <cstdint>

#include "pipeshard/plan/kernels/attention_views.h"
#include "pipeshard/plan/kernels/routed_shape.h"
#include "pipeshard/plan/kernels/window.h"
#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

// Elementwise programs run over blocks of this many elements, with a register for each value.
inline constexpr int64_t kElementwiseBlock = 512;
// Attention takes this many queries at a time, and pads its rows to a multiple of it.
inline constexpr int64_t kAttentionBlock = 32;
// A matrix product copies its second operand in panels of this size, which fit the second cache.
inline constexpr int64_t kMatMulPanelRows = 384;
inline constexpr int64_t kMatMulPanelColumns = 192;
// It takes this many rows of the first at a time, and of a bfloat16 result this many columns.
inline constexpr int64_t kMatMulBlockRows = 1056;
inline constexpr int64_t kMatMulBlockColumns = 2 * kMatMulPanelColumns;
// A routed product takes this many of an expert's rows at a time.
inline constexpr int64_t kRoutedRows = 768;
inline constexpr int64_t kMatMulPadding = 16;  // The floats of a cache line.
// Kernels over dense rows convert a bfloat16 operand this many elements at a time, or by the row.
inline constexpr int64_t kStagingBlock = 2048;
// A convolution takes this many positions at a time. For the weights' gradient they are the rows of
// a panel, and fewer.
inline constexpr int64_t kConvolutionPositions = 800;
inline constexpr int64_t kConvolutionPanelRows = 400;
// Kernels that slide over single planes may run this many floats past a plane's end.
inline constexpr int64_t kPlaneOverrun = 64;

// An odd number of cache lines, so that rows of this length spread over all sets of the cache.
int64_t SpreadRowFloats(int64_t columns);
// The distance between the rows of a copied block of a product's first operand.
int64_t CopiedRowFloats(int64_t depth);
// For a product: the list of what is live, with which its scratch begins.
int64_t SelectionBytes(const proto::Kernel& product);
// The room to convert a view by kStagingBlock; none unless it is bfloat16.
int64_t StagingBytes(const proto::View& view);

// The floats in each part of the scratch of a convolution that is not planewise, in this order.
struct ConvolutionScratch {
  explicit ConvolutionScratch(const WindowedShape& shape);

  int64_t panel;
  int64_t box;
  int64_t sums;
};

// The bytes in each part of the scratch with which attention applies a mask or a bias, in this
// order. A cell is kAttentionBlock queries by as many keys.
struct MaskScratch {
  static constexpr int64_t kRunBytes = 32;

  explicit MaskScratch(const AttentionViews& views);

  int64_t bytes() const { return registers + addends + trees + bounds + runs; }

  int64_t leaves = 1;  // Of a binary tree over the cells along the keys.
  int64_t registers = 0;
  int64_t addends = 0;
  int64_t trees = 0;
  int64_t bounds = 0;
  int64_t runs = 0;
};

// The bytes in each part of the scratch of a routed product, in this order.
struct RoutedScratch {
  explicit RoutedScratch(const RoutedShape& shape);

  int64_t product;  // As a matrix product's.
  int64_t y_rows;   // Those of one expert, up to kRoutedRows.
  int64_t sums;     // Over the slots, if the result is bfloat16.
  int64_t order;    // Each expert's end among the sorted slots, and then those.
};

// The kernel must have passed CheckKernel.
int64_t CpuScratchBytes(const proto::Kernel& kernel);

}  // namespace pipeshard
