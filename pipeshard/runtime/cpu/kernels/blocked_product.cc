// A panel of b is packed into the second cache, and meets a few rows of a at a time. Those are read
// where they lie if they can be. What comes next of either is fetched during the arithmetic.
#include "pipeshard/runtime/cpu/kernels/blocked_product.h"

#include "pipeshard/runtime/cpu/kernels/common/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "pipeshard/runtime/cpu/kernels/blocked_product.cc"
#include "hwy/foreach_target.h"

#include "pipeshard/runtime/cpu/kernels/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipeshard::cpu::HWY_NAMESPACE {
namespace {

// Rows of a are fetched and copied this many at a time: whole strips, and whole cache lines.
constexpr int64_t kGroupRows = 48;
static_assert(kGroupRows % kPatchRows == 0 && kMatMulBlockRows % kGroupRows == 0);

struct ContiguousRows {
  const float* Row(int64_t i) const { return data + i * stride; }
  static int64_t Column(int64_t k) { return k; }
  ContiguousRows FromRow(int64_t i) const { return {Row(i), stride}; }

  const float* data;
  int64_t stride;
};

class Blocks {
 public:
  Blocks(const BlockedProduct& product, float* scratch)
      : p_(product),
        copies_a_(p_.a.is_narrow() || p_.a.column_stride != 1 || p_.factor != 1),
        row_step_(EvenBlock(p_.rows, kMatMulBlockRows, kGroupRows)),
        column_step_(EvenBlock(p_.columns, kMatMulPanelColumns, kPatchColumns)),
        depth_step_(EvenBlock(p_.depth, kMatMulPanelRows, kMatMulPadding)),
        panel_(scratch),
        copy_{scratch + kMatMulPanelRows * kMatMulPanelColumns, CopiedRowFloats(p_.depth)} {}

  void Run() const {
    for (Block block = At(0, 0, 0); block.rows > 0;) {
      const Block next = After(block);
      Multiply(block, next);
      block = next;
    }
  }

 private:
  struct Block {
    int64_t row;
    int64_t column;
    int64_t term;
    int64_t rows;  // 0 past the end.
    int64_t columns;
    int64_t depth;
  };

  Block At(int64_t row, int64_t column, int64_t term) const {
    if (row >= p_.rows) return {};
    return {row,
            column,
            term,
            std::min(row_step_, p_.rows - row),
            std::min(column_step_, p_.columns - column),
            std::min(depth_step_, p_.depth - term)};
  }

  Block After(const Block& block) const {
    const int64_t column = block.column + block.columns;
    const int64_t term = block.term + block.depth;
    if (column < p_.columns) return At(block.row, column, block.term);
    return term < p_.depth ? At(block.row, 0, term) : At(block.row + block.rows, 0, 0);
  }

  // The first panel makes the copy of a, and the others use it.
  bool FindsCopy(const Block& block) const { return copies_a_ && block.column > 0; }

  Lookahead GroupAt(const Block& block, int64_t row) const {
    const StoredMatrix source =
        FindsCopy(block) ? AsStored(copy_) : p_.a.From(block.row, block.term);
    return {std::min(kGroupRows, block.rows - row), block.depth, source.From(row, 0)};
  }

  ContiguousRows RowsOfA(const Block& block, int64_t row, int64_t rows) const {
    const StoredMatrix source = p_.a.From(block.row + row, block.term);
    if (!copies_a_) return {source.As<float>().data, source.row_stride};
    const Matrix<float> copy = copy_.From(row, 0);
    if (!FindsCopy(block)) {
      LoadMatrix(rows, block.depth, source, copy);
      for (int64_t i = 0; p_.factor != 1 && i < rows; ++i) {
        ForEachVector(block.depth, [&](auto at) HWY_ATTR {
          at.Store(hn::Mul(at.Load(&copy(i, 0)), Splat(p_.factor)), &copy(i, 0));
        });
      }
    }
    return {copy.data, copy.row_stride};
  }

  void Multiply(const Block& block, const Block& next) const {
    const Panel panel = {panel_, block.depth, block.columns};
    Pack(0, block.depth, p_.b.From(block.term, block.column), panel);
    Lookahead next_panel(next.depth, next.columns, p_.b.From(next.term, next.column));
    const Destination to = {block.term == 0 ? p_.addend : p_.c, p_.c};
    for (int64_t row = 0; row < block.rows; row += kGroupRows) {
      const int64_t rows = std::min(kGroupRows, block.rows - row);
      Lookahead next_rows = row + rows < block.rows ? GroupAt(block, row + rows) : GroupAt(next, 0);
      MultiplyPanel(rows, RowsOfA(block, row, rows), panel, to.From(block.row + row, block.column),
                    next_rows, next_panel);
    }
  }

  const BlockedProduct& p_;
  const bool copies_a_;
  const int64_t row_step_;
  const int64_t column_step_;
  const int64_t depth_step_;
  float* const panel_;
  const Matrix<float> copy_;
};

void RunBlocks(const BlockedProduct& product, float* scratch) { Blocks(product, scratch).Run(); }

}  // namespace
}  // namespace pipeshard::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipeshard::cpu {

HWY_EXPORT(RunBlocks);

void MultiplyInBlocks(const BlockedProduct& product, float* scratch) {
  HWY_DYNAMIC_DISPATCH(RunBlocks)(product, scratch);
}

}  // namespace pipeshard::cpu
#endif
