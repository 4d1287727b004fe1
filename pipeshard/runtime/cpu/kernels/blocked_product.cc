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
        copies_a_(p_.a.is_narrow() || p_.a.column_stride != 1 || p_.factor != 1 ||
                  p_.terms.has_gaps()),
        row_step_(EvenBlock(p_.rows.size(), kMatMulBlockRows, kGroupRows)),
        column_step_(EvenBlock(p_.columns, kMatMulPanelColumns, kPatchColumns)),
        depth_step_(EvenBlock(p_.terms.size(), kMatMulPanelRows, kMatMulPadding)),
        panel_(scratch),
        copy_{scratch + kMatMulPanelRows * kMatMulPanelColumns, CopiedRowFloats(p_.terms.size())} {}

  void Run() const {
    for (Block block = At(0, 0, 0); block.rows > 0;) {
      const Block next = After(block);
      Multiply(block, next);
      block = next;
    }
  }

 private:
  // Its rows and terms count among the chosen ones.
  struct Block {
    int64_t row;
    int64_t column;
    int64_t term;
    int64_t rows;  // 0 past the end.
    int64_t columns;
    int64_t depth;
  };

  Block At(int64_t row, int64_t column, int64_t term) const {
    if (row >= p_.rows.size()) return {};
    return {row,
            column,
            term,
            std::min(row_step_, p_.rows.size() - row),
            std::min(column_step_, p_.columns - column),
            std::min(depth_step_, p_.terms.size() - term)};
  }

  Block After(const Block& block) const {
    const int64_t column = block.column + block.columns;
    const int64_t term = block.term + block.depth;
    if (column < p_.columns) return At(block.row, column, block.term);
    return term < p_.terms.size() ? At(block.row, 0, term) : At(block.row + block.rows, 0, 0);
  }

  Selection GroupOf(const Block& block, int64_t row) const {
    return p_.rows.Part(block.row + row, std::min(kGroupRows, block.rows - row));
  }
  bool Copies(const Selection& group) const { return copies_a_ || group.has_gaps(); }
  // The first panel makes the copy of a, and the others use it.
  bool FindsCopy(const Block& block, const Selection& group) const {
    return Copies(group) && block.column > 0;
  }
  StoredMatrix StartOfA(const Block& block, int64_t row) const {
    return p_.a.From(p_.rows[block.row + row], p_.terms[block.term]);
  }
  StoredMatrix StartOfB(const Block& block) const {
    return p_.b.From(p_.terms[block.term], block.column);
  }

  Lookahead GroupAt(const Block& block, int64_t row) const {
    if (block.rows == 0) return {};
    const Selection group = GroupOf(block, row);
    return {group.size(), block.depth,
            FindsCopy(block, group) ? AsStored(copy_.From(row, 0)) : StartOfA(block, row)};
  }

  ContiguousRows RowsOfA(const Block& block, int64_t row, const Selection& group) const {
    const StoredMatrix source = StartOfA(block, row);
    if (!Copies(group)) return {source.As<float>().data, source.row_stride};
    const Matrix<float> copy = copy_.From(row, 0);
    if (FindsCopy(block, group)) return {copy.data, copy.row_stride};
    const Selection terms = p_.terms.Part(block.term, block.depth);
    for (const auto& [to_row, from_row, rows] : group.Runs()) {
      for (const auto& [to_term, from_term, depth] : terms.Runs())
        LoadMatrix(rows, depth, source.From(from_row, from_term), copy.From(to_row, to_term));
    }
    for (int64_t i = 0; p_.factor != 1 && i < group.size(); ++i) {
      ForEachVector(block.depth, [&](auto at) HWY_ATTR {
        at.Store(hn::Mul(at.Load(&copy(i, 0)), Splat(p_.factor)), &copy(i, 0));
      });
    }
    return {copy.data, copy.row_stride};
  }

  // A strip of rows that has a gap is summed aside.
  static void MultiplyWithGaps(const Selection& rows, const ContiguousRows& a, const Panel& b,
                               const Destination& to, Lookahead& sooner, Lookahead& later) {
    HWY_ALIGN std::array<float, kPatchRows * kMatMulPanelColumns> spare;
    const Matrix<float> strip = {spare.data(), kMatMulPanelColumns};
    for (int64_t row = 0, count = 0; row < rows.size(); row += count) {
      count = rows.RunAt(row) / kPatchRows * kPatchRows;
      if (count > 0) {
        MultiplyPanel(count, a.FromRow(row), b, to.From(rows[row], 0), sooner, later);
        continue;
      }
      count = std::min<int64_t>(kPatchRows, rows.size() - row);
      const bool adds = to.addend.data != nullptr;
      for (int64_t i = 0; adds && i < count; ++i)
        std::copy_n(&to.addend(rows[row + i], 0), b.columns, &strip(i, 0));
      MultiplyPanel(count, a.FromRow(row), b, {adds ? strip : Matrix<float>(), strip}, sooner,
                    later);
      for (int64_t i = 0; i < count; ++i)
        std::copy_n(&strip(i, 0), b.columns, &to.sum(rows[row + i], 0));
    }
  }

  void Multiply(const Block& block, const Block& next) const {
    const Panel panel = {panel_, block.depth, block.columns};
    for (const auto& [to, from, depth] : p_.terms.Part(block.term, block.depth).Runs())
      Pack(to, depth, StartOfB(block).From(from, 0), panel);
    Lookahead next_panel(next.depth, next.columns, StartOfB(next));
    const Destination all = {block.term == 0 ? p_.addend : p_.c, p_.c};
    for (int64_t row = 0; row < block.rows; row += kGroupRows) {
      const Selection group = GroupOf(block, row);
      const int64_t end = row + group.size();
      Lookahead next_rows = end < block.rows ? GroupAt(block, end) : GroupAt(next, 0);
      const ContiguousRows a = RowsOfA(block, row, group);
      const Destination to =
          all.From(p_.closes_gaps ? block.row + row : p_.rows[block.row + row], block.column);
      if (group.has_gaps() && !p_.closes_gaps) {
        MultiplyWithGaps(group, a, panel, to, next_rows, next_panel);
      } else {
        MultiplyPanel(group.size(), a, panel, to, next_rows, next_panel);
      }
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
