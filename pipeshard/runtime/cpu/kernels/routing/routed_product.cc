// Sorts the slots by expert, and multiplies each expert's rows as one matrix.
#include <algorithm>
#include <array>
#include <numeric>

#include "pipeshard/base/shape.h"
#include "pipeshard/base/status.h"
#include "pipeshard/runtime/cpu/kernels/blocked_product.h"
#include "pipeshard/runtime/cpu/kernels/common/families.h"
#include "pipeshard/runtime/cpu/kernels/common/staging.h"

namespace pipeshard::cpu {
namespace {

using Slots = absl::Span<const int64_t>;
using RowList = std::array<int64_t, kRoutedRows>;

class Router {
 public:
  Router(const proto::Kernel& kernel, const KernelArguments& arguments, int64_t tile_begin)
      : kernel_(kernel), shape_(kernel), arguments_(arguments), tile_begin_(tile_begin) {
    const RoutedScratch parts(shape_);
    std::byte* next = arguments.scratch;
    const auto take = [&](int64_t bytes) {
      return reinterpret_cast<float*>(std::exchange(next, next + bytes));
    };
    product_scratch_ = take(parts.product);
    y_rows_ = {take(parts.y_rows), SpreadRowFloats(shape_.n())};
    sums_ = {parts.sums > 0 ? take(parts.sums) : Start(shape_.y, arguments), shape_.n()};
    ends_ = reinterpret_cast<int64_t*>(next);
    order_ = ends_ + shape_.held() + 1;
  }

  absl::Status Run() {
    RETURN_IF_ERROR(SortSlots());
    shape_.is_gradient ? SumGradients() : Multiply();
    return absl::OkStatus();
  }

 private:
  Slots Choices() const {
    return {Start<int64_t>(kernel_.inputs(2), arguments_), static_cast<size_t>(shape_.slots())};
  }
  bool IsHeld(int64_t expert) const {
    return expert >= tile_begin_ && expert < tile_begin_ + shape_.held();
  }

  // A counting sort, which keeps each expert's slots in order.
  absl::Status SortSlots() {
    const Slots experts = Choices();
    std::fill_n(ends_, shape_.held() + 1, 0);
    for (const int64_t expert : experts) {
      if (expert != kNoExpert && (expert < 0 || expert >= shape_.experts())) {
        return InvalidArgument("'", kernel_.name(), "': index ", expert, " is out of range for ",
                               shape_.experts(), " entries");
      }
      if (IsHeld(expert)) ++ends_[expert - tile_begin_ + 1];
    }
    std::partial_sum(ends_, ends_ + shape_.held() + 1, ends_);
    for (int64_t slot = 0; slot < shape_.slots(); ++slot) {
      if (IsHeld(experts[slot])) order_[ends_[experts[slot] - tile_begin_]++] = slot;
    }
    return absl::OkStatus();
  }

  Slots SlotsOf(int64_t expert) const {
    const int64_t begin = expert == 0 ? 0 : ends_[expert - 1];
    return {order_ + begin, static_cast<size_t>(ends_[expert] - begin)};
  }

  StoredMatrix AllRowsOf(const proto::View& view) const {
    return StoredStart(view, arguments_, view.shape(2), 1);
  }

  Selection RowsOf(const proto::View& view, Slots slots, RowList& room) const {
    const int64_t slots_of_a_row = shape_.SlotsOfARow(view);
    std::ranges::transform(slots, room.begin(),
                           [&](int64_t slot) { return slot / slots_of_a_row; });
    return {room.data(), std::ssize(slots)};
  }

  StoredMatrix MatrixOf(int64_t expert) const {
    const auto& strides = shape_.weights.strides();
    return StoredStart(shape_.weights, arguments_, strides[1], strides[2])
        .Advanced(expert * strides[0]);
  }

  void MultiplySlots(int64_t expert, Slots slots) const {
    RowList x_list;
    RowList y_list;
    const StoredMatrix y = AllRowsOf(shape_.y);
    const Selection y_rows = RowsOf(shape_.y, slots, y_list);
    const bool rounds = y.is_narrow() && !shape_.sums_slots();
    MultiplyInBlocks({.rows = RowsOf(shape_.x, slots, x_list),
                      .columns = shape_.n(),
                      .terms = shape_.m(),
                      .a = AllRowsOf(shape_.x),
                      .b = MatrixOf(expert),
                      .factor = 1,
                      .addend = shape_.sums_slots() ? sums_ : Matrix<float>(),
                      .c = rounds ? y_rows_ : sums_,
                      .rows_of_c = rounds ? y_rows.size() : y_rows},
                     product_scratch_);
    for (int64_t i = 0; rounds && i < y_rows.size(); ++i)
      StoreMatrix(1, shape_.n(), y_rows_.From(i, 0), y.From(y_rows[i], 0));
  }

  void Multiply() const {
    const StoredMatrix y = StoredStart(shape_.y, arguments_, shape_.n(), 1);
    if (shape_.sums_slots()) std::fill_n(sums_.data, NumElements(shape_.y.shape()), 0);
    const Slots experts = Choices();
    for (int64_t slot = 0; slot < shape_.slots() && !shape_.sums_slots(); ++slot) {
      if (!IsHeld(experts[slot]) || shape_.m() == 0)
        std::fill_n(y.From(slot, 0).data, shape_.n() * y.element_bytes(), std::byte{0});
    }
    for (int64_t expert = 0; expert < shape_.held() && shape_.m() > 0; ++expert) {
      for (size_t first = 0; first < SlotsOf(expert).size(); first += kRoutedRows)
        MultiplySlots(expert, SlotsOf(expert).subspan(first, kRoutedRows));
    }
    if (shape_.sums_slots() && y.is_narrow()) StoreMatrix(shape_.tokens, shape_.n(), sums_, y);
  }

  void SumGradients() const {
    RowList x_list;
    RowList y_list;
    for (int64_t expert = 0; expert < shape_.held(); ++expert) {
      const Matrix<float> sums = {MatrixOf(expert).As<float>().data, shape_.n()};
      if (SlotsOf(expert).empty() && !kernel_.accumulate())
        std::fill_n(sums.data, shape_.m() * shape_.n(), 0);
      for (size_t first = 0; first < SlotsOf(expert).size(); first += kRoutedRows) {
        const Slots slots = SlotsOf(expert).subspan(first, kRoutedRows);
        MultiplyInBlocks({.rows = shape_.m(),
                          .columns = shape_.n(),
                          .terms = RowsOf(shape_.x, slots, x_list),
                          .a = AllRowsOf(shape_.x).Transposed(),
                          .b = AllRowsOf(shape_.y),
                          .factor = 1,
                          .addend = kernel_.accumulate() || first > 0 ? sums : Matrix<float>(),
                          .c = sums,
                          .terms_of_b = RowsOf(shape_.y, slots, y_list)},
                         product_scratch_);
      }
    }
  }

  const proto::Kernel& kernel_;
  const RoutedShape shape_;
  const KernelArguments& arguments_;
  const int64_t tile_begin_;
  float* product_scratch_;
  Matrix<float> y_rows_;  // Before they are rounded.
  Matrix<float> sums_;    // The result itself, unless that is bfloat16.
  int64_t* ends_;
  int64_t* order_;
};

absl::Status RunRouted(const proto::Kernel& kernel, const KernelArguments& arguments,
                       int64_t tile_begin) {
  return Router(kernel, arguments, tile_begin).Run();
}

}  // namespace

Prepared PrepareRoutedProduct(const proto::Kernel& kernel, int64_t tile_begin) {
  return Calling(RunRouted, kernel, tile_begin);
}

}  // namespace pipeshard::cpu
