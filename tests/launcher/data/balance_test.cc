#include "pipeshard/launcher/data/balance.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "pipeshard/base/numeric.h"

namespace pipeshard {
namespace {

using testing::ElementsAre;

TEST(BalanceTest, PairsTheLongestRowWithTheShortest) {
  EXPECT_THAT(BalancedOrder({128, 171, 213, 256}), ElementsAre(3, 0, 2, 1));
  EXPECT_THAT(BalancedOrder({5, 5, 5}), ElementsAre(0, 1, 2));
}

TEST(BalanceTest, AnyEvenSplitIsWithinOneRowOfItsShare) {
  constexpr int64_t kLongest = 1000;
  std::mt19937 random(5);
  for (const int64_t rows : {6, 16, 24, 35, 64, 96}) {
    std::vector<int64_t> work(rows);
    for (int64_t& each : work) each = static_cast<int64_t>(random() % kLongest);
    std::ranges::sort(work);
    const std::vector<int64_t> order = BalancedOrder(work);
    std::vector<int64_t> all(rows);
    std::iota(all.begin(), all.end(), 0);
    ASSERT_TRUE(std::ranges::is_permutation(order, all));
    for (int64_t parts = 2; parts <= 8; ++parts) {
      std::vector<int64_t> sums(parts);
      for (int64_t i = 0; rows % parts == 0 && i < rows; ++i)
        sums[i * parts / rows] += work[order[i]];
      EXPECT_LT(std::ranges::max(sums) - std::reduce(sums.begin(), sums.end()) / parts, kLongest)
          << rows << " rows in " << parts;
    }
  }
}

TEST(BalanceTest, MovesAllInputsOfARowTogetherAndOnlyIfOneShowsWork) {
  proto::Plan plan;
  plan.set_batch(3);
  InputValues values;
  for (const std::vector<int64_t>& numbers :
       {std::vector<int64_t>{0, 1, 2, 3, 4, 5}, std::vector<int64_t>{0, -100, 7, 0, 7, 7}}) {
    proto::Input& input = *plan.add_inputs();
    input.set_type(proto::INT64);
    input.add_shape(3);
    input.add_shape(2);
    values.emplace_back(TensorType{DType::kInt64, {3, 2}});
    std::ranges::copy(numbers, values.back().elements<int64_t>().begin());
  }
  BalanceRows(plan, values);
  EXPECT_THAT(values[0].elements<int64_t>(), ElementsAre(0, 1, 2, 3, 4, 5));
  plan.mutable_inputs(1)->set_shows_work(true);
  BalanceRows(plan, values);
  EXPECT_THAT(values[0].elements<int64_t>(), ElementsAre(4, 5, 0, 1, 2, 3));
  EXPECT_THAT(values[1].elements<int64_t>(), ElementsAre(7, 7, 0, -100, 7, 0));
}

}  // namespace
}  // namespace pipeshard
