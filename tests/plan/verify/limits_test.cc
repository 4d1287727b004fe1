// Small plans that ask for much.
#include "pipeshard/plan/verify/verify.h"
#include "tests/runtime/support/plan_builder.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

class VerifyLimitsTest : public testing::Test {
 protected:
  void SetUp() override {
    builder_.Count(0, PlanBuilder::kFirst);
    builder_.Transfer(0, PlanBuilder::kFirst, 1, PlanBuilder::kFirst);
    ASSERT_OK(Verify(plan_));
  }

  proto::Task& LastTask() { return *plan_.mutable_tasks()->rbegin(); }

  PlanBuilder builder_{{2}, {{0}, {1}}, 8};
  proto::Plan& plan_ = builder_.message();
};

TEST_F(VerifyLimitsTest, DaysOfWorkInFourBytes) {
  proto::View& output = *LastTask().mutable_kernels(0)->mutable_outputs(0);
  output.set_shape(0, int64_t{1} << 47);
  output.set_strides(0, 0);
  EXPECT_TRUE(IsRefused(Verify(plan_), "writes several elements to one place"));
}

TEST_F(VerifyLimitsTest, AnEndlessElementwiseProgram) {
  proto::Elementwise& program = *LastTask().mutable_kernels(0)->mutable_elementwise();
  while (program.steps_size() < 16383) program.add_steps();
  EXPECT_OK(VerifyLimits(plan_));
  program.add_steps();
  EXPECT_TRUE(IsRefused(Verify(plan_), "16385 operands and steps; the limit is 16384"));
}

TEST_F(VerifyLimitsTest, ManyPrograms) {
  while (plan_.programs_size() < 17) *plan_.add_programs() = plan_.programs(1);
  EXPECT_TRUE(IsRefused(Verify(plan_), "17 programs; the limit is 16"));
}

TEST_F(VerifyLimitsTest, ManySetsOfOneLargeTask) {
  while (LastTask().kernels_size() < 5000) *LastTask().add_kernels() = LastTask().kernels(0);
  for (int i = 0; i < 5000; ++i) plan_.add_task_sets()->add_tasks(plan_.tasks_size() - 1);
  EXPECT_TRUE(IsRefused(Verify(plan_), "the task sets repeat"));
}

TEST_F(VerifyLimitsTest, AFirstRowThatWouldOverflow) {
  builder_.code(0).mutable_instructions(0)->mutable_run()->set_first_row(INT64_MAX);
  EXPECT_TRUE(IsRefused(Verify(plan_), "its first row is"));
}

TEST_F(VerifyLimitsTest, AReceiveThatRepeatsALargeRoute) {
  proto::Route& route = *plan_.mutable_routes(0);
  while (route.pieces_size() < 5000) route.add_pieces();
  for (proto::Instruction& instruction : *builder_.code(1).mutable_instructions()) {
    if (!instruction.has_receive()) continue;
    proto::Transfer& receive = *instruction.mutable_receive();
    while (receive.parts_size() < 5000) *receive.add_parts() = receive.parts(0);
  }
  EXPECT_TRUE(IsRefused(Verify(plan_), "scatter into more than 16777216 ranges"));
}

}  // namespace
}  // namespace pipeshard
