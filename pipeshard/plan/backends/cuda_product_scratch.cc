#include "pipeshard/plan/backends/cuda_product_scratch.h"

#include <algorithm>
#include <initializer_list>

#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/backends/cuda_live_rows.h"
#include "pipeshard/plan/backends/cuda_scratch.h"
#include "pipeshard/plan/kernels/float_views.h"
#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

// Stops at a size that no arena has, and that leaves room to add many such.
int64_t Times(std::initializer_list<int64_t> factors) {
  constexpr int64_t kBeyondAnyArena = int64_t{1} << 56;
  int64_t product = 1;
  for (const int64_t factor : factors) {
    product = factor > 0 && product > kBeyondAnyArena / factor ? kBeyondAnyArena : product * factor;
  }
  return product;
}

// Adds a part to the `total`, and returns its offset.
int64_t Take(int64_t& total, std::initializer_list<int64_t> factors) {
  const int64_t offset = total;
  total += RoundUp(Times(factors), kCudaScratchAlignment);
  return offset;
}

// Room to split a deep sum into partial results, up to the size that NVIDIA advises for an H100.
int64_t WorkspaceBytes(int64_t results, int64_t depth) {
  constexpr int64_t kCounterBytes = 4096;
  constexpr int64_t kDepthOfAPart = 256;
  constexpr int64_t kMostParts = 32;
  constexpr int64_t kMostBytes = int64_t{32} << 20;
  const int64_t parts = std::min(depth / kDepthOfAPart, kMostParts);
  return std::min(kCounterBytes + Times({results, parts, kFloatBytes}), kMostBytes);
}

// Its distinct matrices, with either padded rows or padded columns.
int64_t CopiedElements(const proto::View& operand) {
  const int last = operand.shape_size() - 1;
  int64_t matrices = 1;
  for (int dim = 0; dim < last - 1; ++dim) {
    if (operand.strides(dim) != 0) matrices *= operand.shape(dim);
  }
  const int64_t rows = operand.shape(last - 1);
  const int64_t columns = operand.shape(last);
  return matrices * std::max(rows * RoundUp(columns, kCudaRowMultiple),
                             columns * RoundUp(rows, kCudaRowMultiple));
}

int64_t PaddedRow(int64_t size) { return RoundUp(std::max<int64_t>(size, 1), kCudaRowMultiple); }

CudaAttentionScratch AttentionSizes(const AttentionViews& views, int64_t queries) {
  const bool is_narrow = std::ranges::all_of(
      std::array{views.dy, &views.q, &views.k, &views.v},
      [](const proto::View* view) { return view == nullptr || view->type() == proto::BFLOAT16; });
  return {.type = is_narrow ? proto::BFLOAT16 : proto::FLOAT32,
          .groups = views.k.shape(0) * views.k.shape(1),
          .members = views.q.shape(1) / std::max<int64_t>(views.k.shape(1), 1),
          .queries = queries,
          .keys = PaddedRow(views.k.shape(2)),
          .key_width = PaddedRow(views.k.shape(3)),
          .value_width = PaddedRow(views.v.shape(3))};
}

// Blocks of about equal size.
int64_t GroupsOfABlock(int64_t groups, int64_t scores_of_a_group) {
  const int64_t most = std::clamp<int64_t>(
      kCudaAttentionScores / std::max<int64_t>(scores_of_a_group, 1), 1, kCudaMostBatches);
  return groups == 0 ? 0 : CeilDiv(groups, CeilDiv(groups, most));
}

CudaAttentionScratch LayOutAttention(const AttentionViews& views, int64_t queries) {
  CudaAttentionScratch parts = AttentionSizes(views, queries);
  const bool is_gradient = views.is_gradient();
  const int64_t element = SizeOf(ToDType(parts.type));
  const int64_t query_rows = Times({parts.groups, parts.members, parts.queries});
  const int64_t key_rows = parts.groups * parts.keys;
  const int64_t block_rows = parts.members * std::min(parts.queries, kCudaAttentionQueries);
  parts.block_groups = GroupsOfABlock(parts.groups, Times({block_rows, parts.keys}));
  const int64_t scores = Times({parts.block_groups, block_rows, parts.keys});
  parts.workspace_bytes = WorkspaceBytes(
      Times({parts.block_groups, block_rows, std::max(parts.key_width, parts.value_width)}),
      parts.keys);

  int64_t& total = parts.bytes;
  Take(total, {parts.workspace_bytes});
  parts.q = Take(total, {query_rows, parts.key_width, element});
  parts.k = Take(total, {key_rows, parts.key_width, element});
  parts.v = Take(total, {key_rows, parts.value_width, element});
  parts.dy = Take(total, {is_gradient ? query_rows : 0, parts.value_width, element});
  parts.result =
      Take(total, {query_rows, is_gradient ? parts.key_width : parts.value_width, kFloatBytes});
  parts.dk = Take(total, {is_gradient ? key_rows : 0, parts.key_width, kFloatBytes});
  parts.dv = Take(total, {is_gradient ? key_rows : 0, parts.value_width, kFloatBytes});
  parts.scores = parts.weights = Take(total, {scores, kFloatBytes});
  parts.dweights = parts.dscores = Take(total, {is_gradient ? scores : 0, kFloatBytes});
  if (parts.type != proto::FLOAT32 || views.options.soft_cap() > 0) {
    parts.weights = Take(total, {scores, element});
    parts.dscores = Take(total, {is_gradient ? scores : 0, element});
  }
  return parts;
}

}  // namespace

proto::ElementType CudaOperandType(const proto::Kernel& product) {
  const bool is_wide =
      product.inputs(0).type() == proto::FLOAT32 || product.inputs(1).type() == proto::FLOAT32;
  return is_wide ? proto::FLOAT32 : proto::BFLOAT16;
}

CudaProductScratch LayOutCudaProduct(const proto::Kernel& product) {
  const int64_t results = NumElements(product.outputs(0).shape());
  const int64_t depth = *product.inputs(0).shape().rbegin();
  if (results == 0 || depth == 0) return {};
  CudaProductScratch parts = {.workspace_bytes = WorkspaceBytes(results, depth)};
  Take(parts.bytes, {parts.workspace_bytes});
  if (ProductFactor(product) != nullptr) parts.scalars = Take(parts.bytes, {kCudaScratchAlignment});
  const proto::ElementType type = CudaOperandType(product);
  for (int i = 0; i < 2; ++i) {
    if (product.inputs(i).type() == type) continue;
    parts.operands[i] =
        Take(parts.bytes, {CopiedElements(product.inputs(i)), SizeOf(ToDType(type))});
  }
  if (type == proto::FLOAT32 && product.outputs(0).type() != type) {
    parts.result = Take(parts.bytes, {results, kFloatBytes});
  }
  return parts;
}

CudaAttentionScratch LayOutCudaAttention(const proto::Kernel& kernel) {
  const AttentionViews views(kernel);
  return LayOutAttention(views, views.q.shape(2));
}

CudaMaskScratch LayOutCudaMask(const AttentionViews& views) {
  constexpr int64_t kChunkMultiple = 128;
  const int64_t queries = views.q.shape(2);
  Shape shape = {views.q.shape(0), views.q.shape(1), queries, views.k.shape(2)};
  for (int dim = 0; dim < std::ssize(shape); ++dim) {
    if (!views.MaskVariesAlong(dim)) shape[dim] = 1;
  }
  const int64_t room = kCudaMaskElements / Times({shape[0], shape[1], shape[3]});
  shape[2] = std::min(shape[2], std::max<int64_t>(room / kChunkMultiple, 1) * kChunkMultiple);
  const int64_t chunk = views.MaskVariesAlong(2) ? shape[2] : queries;
  CudaMaskScratch parts = {shape, chunk, chunk < queries};
  parts.bias = Take(parts.bytes, {shape[0], shape[1], shape[2], shape[3], kFloatBytes});
  if (parts.has_chunks)
    parts.of_queries = Take(parts.bytes, {views.q.shape(0), views.q.shape(1), chunk, kFloatBytes});
  for (int i = 0; i < 2 && parts.has_chunks && views.is_gradient(); ++i) {
    const TensorType type = TypeOf(i == 0 ? *views.dk : *views.dv);
    parts.terms[i] = Take(parts.bytes, {type.bytes()});
    parts.sums[i] = Take(parts.bytes, {NumElements(type.shape), kFloatBytes});
  }
  const int64_t last = parts.has_chunks ? queries % chunk : 0;
  parts.rest =
      Take(parts.bytes,
           {std::max(LayOutAttention(views, chunk).bytes, LayOutAttention(views, last).bytes)});
  return parts;
}

int64_t CudaProductScratchBytes(const proto::Kernel& kernel) {
  return std::max(LayOutCudaProduct(kernel).bytes, CudaLiveRows(kernel).bytes);
}

int64_t CudaAttentionScratchBytes(const proto::Kernel& kernel) {
  const AttentionViews views(kernel);
  return views.options.has_mask() ? LayOutCudaMask(views).bytes : LayOutCudaAttention(kernel).bytes;
}

}  // namespace pipeshard
