#include "pipeshard/base/failure/stall_detector.h"

#include <gtest/gtest.h>

namespace pipeshard {
namespace {

constexpr int kIntervals = 40;
constexpr double kTimeout =
    (kIntervals - 0.5) * std::chrono::duration<double>(kWatchInterval).count();

int IntervalsUntilStalled(StallDetector& detector, int64_t progress) {
  int intervals = 1;
  while (!detector.HasStalled(progress)) ++intervals;
  return intervals;
}

TEST(StallDetectorTest, CountsFromTheLatestProgress) {
  StallDetector detector(kTimeout);
  for (int i = 0; i < 10 * kIntervals; ++i) ASSERT_FALSE(detector.HasStalled(i / (kIntervals - 1)));
  ASSERT_FALSE(detector.HasStalled(1000));
  EXPECT_EQ(IntervalsUntilStalled(detector, 1000), kIntervals);
}

TEST(StallDetectorTest, AsksOtherHostsOnlyWhileNothingMovesHere) {
  int64_t questions = 0;
  const std::function<int64_t()> elsewhere = [&] { return std::min<int64_t>(++questions, 7); };
  StallDetector detector(kTimeout, 0, &elsewhere);
  for (int i = 1; i <= 100; ++i) ASSERT_FALSE(detector.HasStalled(i));
  EXPECT_EQ(questions, 0);
  EXPECT_EQ(IntervalsUntilStalled(detector, 100), 7 * kIntervals / 4 + kIntervals);
  EXPECT_EQ(questions, 7 + 4);
}

}  // namespace
}  // namespace pipeshard
