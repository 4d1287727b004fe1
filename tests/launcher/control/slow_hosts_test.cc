#include "pipeshard/launcher/control/slow_hosts.h"

#include <gmock/gmock.h>

namespace pipeshard {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::StartsWith;

// Hosts of one device, which is planned to compute for 0.1 s.
class SlowHostsTest : public ::testing::Test {
 protected:
  // Every fourth step is timed.
  std::vector<std::string> Train(double seconds, const std::map<int, double>& compute_seconds,
                                 double step_seconds = 0.5) {
    std::map<DeviceId, double> timed;
    for (const auto& [device, taken] : compute_seconds) timed[DeviceId(device)] = taken;
    for (int step = 1; step <= seconds / step_seconds; ++step) {
      hosts_.AddStep(step_seconds, step % 4 == 0 ? timed : std::map<DeviceId, double>());
    }
    return hosts_.TakeWarnings();
  }

  SlowHosts hosts_{{{DeviceId(0), {0, 0.1}}, {DeviceId(1), {1, 0.1}}, {DeviceId(2), {2, 0.1}}},
                   {"first", "second", "third"}};
};

TEST_F(SlowHostsTest, NamesASlowHostOnceAfterTenSeconds) {
  const std::map<int, double> times = {{0, 0.1}, {1, 0.3}, {2, 0.11}};
  EXPECT_THAT(Train(8, times), IsEmpty());
  EXPECT_THAT(Train(2, times), ElementsAre(StartsWith("second is slower than planned")));
  EXPECT_THAT(Train(100, times), IsEmpty());
}

TEST_F(SlowHostsTest, HostsThatAreEquallySlowAreNotNamed) {
  EXPECT_THAT(Train(100, {{0, 0.4}, {1, 0.45}, {2, 0.38}}), IsEmpty());
}

TEST_F(SlowHostsTest, AHostThatKeepsToThePlanIsNotNamed) {
  EXPECT_THAT(Train(100, {{0, 0.03}, {1, 0.1}, {2, 0.03}}, /*step_seconds=*/0.125), IsEmpty());
}

TEST_F(SlowHostsTest, SpellsOfSlownessAreNoise) {
  for (int spell = 0; spell < 10; ++spell) {
    EXPECT_THAT(Train(8, {{0, 0.4}, {1, 0.1}, {2, 0.1}}), IsEmpty());
    EXPECT_THAT(Train(2, {{0, 0.1}, {1, 0.1}, {2, 0.1}}), IsEmpty());
  }
}

TEST_F(SlowHostsTest, SlownessThatCostsTheStepLittleIsNotNamed) {
  EXPECT_THAT(Train(1000, {{0, 0.3}, {1, 0.1}, {2, 0.1}}, /*step_seconds=*/5), IsEmpty());
}

TEST_F(SlowHostsTest, AHostWithMoreWorkIsNotSlow) {
  hosts_ = SlowHosts({{DeviceId(0), {0, 0.3}}, {DeviceId(1), {1, 0.1}}}, {"first", "second"});
  EXPECT_THAT(Train(100, {{0, 0.45}, {1, 0.15}}), IsEmpty());
}

}  // namespace
}  // namespace pipeshard
