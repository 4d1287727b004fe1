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

struct ListedRows {
  const float* Row(int64_t i) const { return starts[i]; }
  static int64_t Column(int64_t k) { return k; }
  ListedRows FromRow(int64_t i) const { return {starts + i}; }

  const float* const* starts;
};

class Blocks {
 public:
  Blocks(const BlockedProduct& product, float* scratch)
      : p_(product),
        rows_of_c_(p_.rows_of_c.value_or(p_.rows)),
        terms_of_b_(p_.terms_of_b.value_or(p_.terms)),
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

  // Some rows of a block of a, from their first element.
  struct Group {
    Selection rows;
    Selection terms;
    StoredMatrix matrix;
  };

  Group GroupInA(const Block& block, int64_t row) const {
    return {p_.rows.Part(block.row + row, std::min(kGroupRows, block.rows - row)),
            p_.terms.Part(block.term, block.depth),
            p_.a.From(p_.rows[block.row + row], p_.terms[block.term])};
  }
  Group GroupInCopy(const Block& block, int64_t row) const {
    return {std::min(kGroupRows, block.rows - row), block.depth, AsStored(copy_.From(row, 0))};
  }

  // The first panel makes the copy of a, and the others use it.
  Lookahead FetchOfGroup(const Block& block, int64_t row) const {
    if (block.rows == 0) return {};
    const Group group =
        copies_a_ && block.column > 0 ? GroupInCopy(block, row) : GroupInA(block, row);
    return {group.rows, group.terms, group.matrix};
  }

  Group ReadyGroup(const Block& block, int64_t row) const {
    if (!copies_a_) return GroupInA(block, row);
    if (block.column == 0) Copy(GroupInA(block, row), copy_.From(row, 0));
    return GroupInCopy(block, row);
  }

  void Copy(const Group& group, Matrix<float> copy) const {
    for (const auto& [to, from, rows] : group.rows.Runs())
      CopyTerms(rows, group.terms, group.matrix.From(from, 0), copy.From(to, 0));
    for (int64_t i = 0; p_.factor != 1 && i < group.rows.size(); ++i) {
      ForEachVector(group.terms.size(), [&](auto at) HWY_ATTR {
        at.Store(hn::Mul(at.Load(&copy(i, 0)), Splat(p_.factor)), &copy(i, 0));
      });
    }
  }

  // Short runs are first put side by side, since only whole squares are transposed with vectors.
  static void CopyTerms(int64_t rows, const Selection& terms, const StoredMatrix& source,
                        Matrix<float> copy) {
    constexpr int64_t kTermsAtOnce = 32;
    HWY_ALIGN std::array<float, kGroupRows * kTermsAtOnce> spare;
    const Matrix<float> joined = {spare.data(), 1, kGroupRows};
    for (int64_t term = 0, count = 0; term < terms.size(); term += count) {
      count = terms.RunAt(term);
      if (count >= std::min(kTermsAtOnce, terms.size() - term)) {
        LoadMatrix(rows, count, source.From(0, terms[term]), copy.From(0, term));
        continue;
      }
      count = std::min(kTermsAtOnce, terms.size() - term);
      for (int64_t i = 0; i < count; ++i)
        LoadColumn(rows, source.From(0, terms[term + i]), &joined(0, i));
      CopyMatrix(rows, count, joined, copy.From(0, term));
    }
  }

  // A call of LoadMatrix would take longer than so few floats.
  static HWY_INLINE void LoadColumn(int64_t rows, const StoredMatrix& source, float* column) {
    if (source.is_narrow() || source.row_stride != 1 || rows % kLanes != 0)
      return LoadMatrix(rows, 1, source, {column, 1, kGroupRows});
    for (int64_t i = 0; i < rows; i += kLanes) Store(Load(source.As<float>().data + i), column + i);
  }

  Selection TermsOfB(const Block& block) const { return terms_of_b_.Part(block.term, block.depth); }
  StoredMatrix StartOfB(const Block& block) const {
    return p_.b.From(terms_of_b_[block.term], block.column);
  }

  void Multiply(const Block& block, const Block& next) const {
    const Panel panel = {panel_, block.depth, block.columns};
    Pack(0, TermsOfB(block), StartOfB(block), panel);
    Lookahead next_panel(TermsOfB(next), next.columns, StartOfB(next));
    std::array<const float*, kGroupRows> starts;
    std::array<int64_t, kGroupRows> targets;
    const Destination to = {block.term == 0 ? p_.addend : p_.c, p_.c, targets.data()};
    for (int64_t row = 0; row < block.rows; row += kGroupRows) {
      const Group group = ReadyGroup(block, row);
      for (int64_t i = 0; i < group.rows.size(); ++i) {
        starts[i] = &group.matrix.As<float>()(group.rows[i], 0);
        targets[i] = rows_of_c_[block.row + row + i];
      }
      const int64_t end = row + group.rows.size();
      Lookahead next_rows = end < block.rows ? FetchOfGroup(block, end) : FetchOfGroup(next, 0);
      MultiplyPanel(group.rows.size(), ListedRows{starts.data()}, panel, to.From(0, block.column),
                    next_rows, next_panel);
    }
  }

  const BlockedProduct& p_;
  const Selection rows_of_c_;
  const Selection terms_of_b_;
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
