#include "pipeshard/runtime/cuda/kernels/gemm_layout.h"

#include <algorithm>

#include "pipeshard/plan/backends/cuda_product_scratch.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/cuda/kernels/launch_steps.h"

namespace pipeshard::cuda {
namespace {

using Views = std::array<const proto::View*, 3>;

int64_t ElementBytes(const proto::View& view) { return SizeOf(ToDType(view.type())); }

int OtherDim(const proto::View& matrices, int dim) { return 2 * matrices.shape_size() - 3 - dim; }

// A single row or column runs either way, and then runs along `preferred`.
GemmMatrix MatrixOf(const proto::View& view, int preferred) {
  const int inner = RunsAlong(view, preferred) ? preferred : OtherDim(view, preferred);
  const int outer = OtherDim(view, inner);
  return {.transposed = inner<outer, .rows = view.shape(inner), .columns = view.shape(outer),
                              .leading = view.shape(outer)> 1
                            ? view.strides(outer)
                            : view.shape(inner)};
}

GemmLoop Repeated(const GemmLoop& inner, int64_t count) {
  GemmLoop outer = {count, inner.byte_steps};
  for (int64_t& step : outer.byte_steps) step *= inner.count;
  return outer;
}

// Neighbouring dimensions become one where all three views allow it.
std::vector<GemmLoop> BatchLoops(const Views& views) {
  std::vector<GemmLoop> loops;
  for (int dim = views[0]->shape_size() - 3; dim >= 0; --dim) {
    GemmLoop loop = {views[0]->shape(dim)};
    if (loop.count == 1) continue;
    for (int i = 0; i < 3; ++i)
      loop.byte_steps[i] = views[i]->strides(dim) * ElementBytes(*views[i]);
    if (!loops.empty() && loop == Repeated(loops.back(), loop.count)) {
      loops.back().count *= loop.count;
    } else {
      loops.push_back(loop);
    }
  }
  return loops;
}

// Takes the longest loop, or as large a factor of it as one call can do.
GemmLoop TakeBatch(std::vector<GemmLoop>& loops) {
  if (loops.empty()) return {};
  const auto longest = std::ranges::max_element(loops, {}, &GemmLoop::count);
  GemmLoop batch = {std::min(longest->count, kCudaMostBatches), longest->byte_steps};
  while (longest->count % batch.count != 0) --batch.count;
  *longest = Repeated(batch, longest->count / batch.count);
  if (longest->count == 1) loops.erase(longest);
  return batch;
}

}  // namespace

bool RunsAlong(const proto::View& matrices, int dim) {
  const int other = OtherDim(matrices, dim);
  return (matrices.shape(dim) <= 1 || matrices.strides(dim) == 1) &&
         (matrices.shape(other) <= 1 || matrices.strides(other) >= matrices.shape(dim));
}

GemmLayout LayOutGemm(const proto::View& a, const proto::View& b, const proto::View& c) {
  const int last = c.shape_size() - 1;
  const Views views = {&b, &a, &c};
  // Tensor cores do best, and in 8 bits only, with operands that run along the depth.
  GemmLayout layout = {.matrices = {MatrixOf(b, last - 1), MatrixOf(a, last), MatrixOf(c, last)},
                       .loops = BatchLoops(views)};
  const GemmLoop batch = TakeBatch(layout.loops);
  layout.batches = batch.count;
  for (int i = 0; i < 3; ++i) {
    GemmMatrix& matrix = layout.matrices[i];
    const int64_t element = ElementBytes(*views[i]);
    matrix.batch_stride = batch.byte_steps[i] / element;
    std::vector<int64_t> steps = {matrix.leading * element, batch.byte_steps[i]};
    for (const GemmLoop& loop : layout.loops) steps.push_back(loop.byte_steps[i]);
    matrix.alignment = AlignmentOfView(*views[i], steps);
  }
  return layout;
}

}  // namespace pipeshard::cuda
