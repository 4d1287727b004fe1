#include "pipeshard/launcher/data/balance.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

// From the most work to the least, each row joins the half that lacks more for each free place.
// The halves are then cut in the same way.
void Deal(absl::Span<int64_t> rows, const std::vector<int64_t>& work) {
  if (rows.size() <= 2) return;
  const size_t first_size = (rows.size() + 1) / 2;
  const std::array sizes = {first_size, rows.size() - first_size};
  double mean = 0;
  for (const int64_t row : rows) mean += static_cast<double>(work[row]);
  mean /= static_cast<double>(rows.size());
  std::array<std::vector<int64_t>, 2> halves;
  std::array<double, 2> excess = {};
  const auto need = [&](int half) {
    const size_t places = sizes[half] - halves[half].size();
    return places == 0 ? -HUGE_VAL : -excess[half] / static_cast<double>(places);
  };
  for (const int64_t row : rows) {
    const int half = need(0) >= need(1) ? 0 : 1;
    halves[half].push_back(row);
    excess[half] += static_cast<double>(work[row]) - mean;
  }
  std::ranges::copy(halves[1], std::ranges::copy(halves[0], rows.begin()).out);
  Deal(rows.first(first_size), work);
  Deal(rows.subspan(first_size), work);
}

void RaiseToCounts(const Tensor& input, std::vector<int64_t>& work) {
  const Tensor numbers = input.As(DType::kInt64);
  const absl::Span<const int64_t> all = numbers.elements<int64_t>();
  const size_t length = all.size() / work.size();
  for (size_t row = 0; row < work.size(); ++row) {
    const int64_t count = std::ranges::count_if(
        all.subspan(row * length, length), [](int64_t x) { return x != 0 && x != kIgnoredLabel; });
    work[row] = std::max(work[row], count);
  }
}

}  // namespace

std::vector<int64_t> BalancedOrder(const std::vector<int64_t>& work) {
  std::vector<int64_t> order(work.size());
  std::iota(order.begin(), order.end(), 0);
  if (std::ranges::adjacent_find(work, std::not_equal_to()) == work.end()) return order;
  std::ranges::stable_sort(order, std::greater(), [&](int64_t row) { return work[row]; });
  Deal(absl::MakeSpan(order), work);
  return order;
}

void BalanceRows(const proto::Plan& plan, InputValues& values) {
  std::vector<int64_t> work(plan.batch());
  for (int i = 0; i < plan.inputs_size(); ++i) {
    if (plan.inputs(i).shows_work() && !plan.inputs(i).is_setting()) RaiseToCounts(values[i], work);
  }
  const std::vector<int64_t> order = BalancedOrder(work);
  for (int i = 0; i < plan.inputs_size(); ++i) {
    if (plan.inputs(i).is_setting() && plan.inputs(i).name() == kRowOrderSetting)
      std::ranges::copy(order, values[i].elements<int64_t>().begin());
    if (plan.inputs(i).is_setting() || std::ranges::is_sorted(order)) continue;
    const int64_t row_bytes = RowBytes(plan.inputs(i));
    Tensor moved(values[i].type());
    std::byte* next = moved.bytes().data();
    for (const int64_t row : order)
      next = std::copy_n(values[i].bytes().data() + row * row_bytes, row_bytes, next);
    values[i] = std::move(moved);
  }
}

}  // namespace pipeshard
