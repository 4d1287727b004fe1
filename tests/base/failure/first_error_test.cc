#include "pipeshard/base/failure/first_error.h"

#include <gtest/gtest.h>

#include <latch>
#include <optional>
#include <string>
#include <thread>
#include <vector>

namespace pipeshard {
namespace {

TEST(FirstErrorTest, SuccessIsNoError) {
  FirstError error;
  int clean_ups = 0;
  const FirstError::CleanUp clean_up(error, [&] { ++clean_ups; });
  EXPECT_EQ(error.Conclude(absl::OkStatus()), absl::OkStatus());
  EXPECT_FALSE(error.is_set());
  EXPECT_EQ(clean_ups, 0);
}

TEST(FirstErrorTest, TheCauseOutlastsItsConsequences) {
  const absl::Status cause = absl::DataLossError("the cause");
  FirstError error;
  std::vector<absl::Status> seen;
  const FirstError::CleanUp clean_up(
      error, [&] { seen.push_back(error.Conclude(absl::AbortedError("from the clean-up"))); });
  error.Report(cause);
  EXPECT_EQ(error.Conclude(absl::AbortedError("later")), cause);
  EXPECT_EQ(error.Conclude(absl::OkStatus()), cause);
  EXPECT_EQ(seen, std::vector{cause});
}

TEST(FirstErrorTest, CleansUpWhatComesLateAndNotWhatHasGone) {
  FirstError error;
  std::string cleaned;
  std::optional<FirstError::CleanUp> gone(std::in_place, error, [&] { cleaned += "gone"; });
  gone.reset();
  error.Report(absl::InternalError("failed"));
  const FirstError::CleanUp late(error, [&] { cleaned += "late"; });
  EXPECT_EQ(cleaned, "late");
}

TEST(FirstErrorTest, RacingReportsAgreeAndEachCleanUpRunsOnce) {
  constexpr int kThreads = 4;
  for (int round = 0; round < 200; ++round) {
    FirstError error;
    std::atomic<int> clean_ups = 0;
    std::vector<absl::Status> told(kThreads);
    std::latch ready(kThreads);
    std::latch reported(kThreads);
    const auto race = [&](int index) {
      ready.arrive_and_wait();
      const FirstError::CleanUp own(error, [&] { clean_ups += error.is_set() ? 1 : 0; });
      told[index] = error.Conclude(absl::InternalError(std::to_string(index)));
      reported.arrive_and_wait();
    };
    std::vector<std::thread> threads(kThreads);
    for (int index = 0; index < kThreads; ++index) threads[index] = std::thread(race, index);
    for (std::thread& thread : threads) thread.join();
    ASSERT_TRUE(absl::IsInternal(error.status()));
    ASSERT_EQ(told, std::vector(kThreads, error.status()));
    ASSERT_EQ(clean_ups, kThreads);
  }
}

}  // namespace
}  // namespace pipeshard
