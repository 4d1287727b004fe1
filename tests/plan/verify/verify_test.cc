// Each test breaks a good plan in one way.
#include "pipeshard/plan/verify/verify.h"

#include <algorithm>

#include "pipeshard/base/check.h"
#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/gpt.h"
#include "pipeshard/plan/query/plan_access.h"
#include "pipeshard/plan/query/queries.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

using proto::Instruction;
using Instructions = google::protobuf::RepeatedPtrField<Instruction>;

class VerifyTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK_AND_ASSIGN(const Graph model, BuildGpt({2, 16, 2, 8, 20}, 8));
    ASSERT_OK_AND_ASSIGN(const VirtualMesh mesh, VirtualMesh::Local({2, 2}));
    ASSERT_OK_AND_ASSIGN(const Plan plan,
                         Compile({model}, mesh, {2, 4, Schedule::k1F1B, Sharding::kData}));
    plan_ = PlanAccess::Message(plan);
  }

  proto::Program& Train() { return *plan_.mutable_programs(1); }
  Instructions& Code(int stage) { return *Train().mutable_meshes(stage)->mutable_instructions(); }

  Instructions::iterator Find(int stage, Instruction::KindCase kind, int skip = 0) {
    return std::find_if(Code(stage).begin(), Code(stage).end(), [&](const Instruction& candidate) {
      return candidate.kind_case() == kind && skip-- == 0;
    });
  }

  Instructions::iterator FindTask(int stage, const std::string& description) {
    const auto task = std::find_if(
        Code(stage).begin(), Code(stage).end(),
        [&](const Instruction& candidate) { return Describe(plan_, candidate) == description; });
    PIPESHARD_CHECK(task != Code(stage).end());
    return task;
  }

  proto::Kernel& FirstProduct() {
    for (proto::Task& task : *plan_.mutable_tasks()) {
      for (proto::Kernel& kernel : *task.mutable_kernels()) {
        if (kernel.has_matmul()) return kernel;
      }
    }
    std::abort();
  }

  testing::AssertionResult Rejected(const std::string& why) {
    return IsRefused(Verify(plan_), why);
  }

  proto::Plan plan_;
};

class VerifyOutputsTest : public VerifyTest {
 protected:
  void SetUp() override {
    ASSERT_OK_AND_ASSIGN(const Graph model, BuildGpt({2, 16, 2, 8, 20}, 8));
    ASSERT_OK_AND_ASSIGN(const VirtualMesh mesh, VirtualMesh::Local({2, 2}));
    ASSERT_OK_AND_ASSIGN(const Plan plan,
                         CompileInference({model}, mesh, {2, 2, {}, Sharding::kData}));
    plan_ = PlanAccess::Message(plan);
  }

  auto& Yields() { return *plan_.mutable_programs(1)->mutable_meshes(1)->mutable_yields(); }
};

TEST_F(VerifyOutputsTest, RowsThatNothingYields) {
  Yields().RemoveLast();
  EXPECT_TRUE(Rejected("nothing yields row 4 of output 'logits'"));
}

TEST_F(VerifyOutputsTest, AYieldPastTheLastRow) {
  Yields()[1].set_first_row(5);
  EXPECT_TRUE(Rejected("a yield lies outside"));
}

TEST_F(VerifyOutputsTest, AYieldOfAnotherMicrobatchesBuffer) {
  Yields()[1].set_buffer(Yields()[0].buffer());
  EXPECT_TRUE(Rejected("holds microbatch 0"));
}

TEST_F(VerifyOutputsTest, AnOutputThatIsNeverWritten) {
  Code(1).erase(FindTask(1, "forward of stage 1, microbatch 1"));
  EXPECT_TRUE(Rejected("output 'logits' is never written"));
}

TEST_F(VerifyOutputsTest, AnOutputThatIsOverwritten) {
  auto& buffers =
      *FindTask(1, "forward of stage 1, microbatch 1")->mutable_run()->mutable_buffers();
  std::replace(buffers.begin(), buffers.end(), Yields()[1].buffer(), Yields()[0].buffer());
  EXPECT_TRUE(Rejected("holds the output of another microbatch"));
}

TEST_F(VerifyTest, AnEvaluationThatWritesState) {
  proto::Program copy = Train();
  copy.set_name(kEvaluateProgram);
  *plan_.add_programs() = copy;
  EXPECT_TRUE(Rejected("only training may write"));
}

TEST_F(VerifyTest, ASendWithoutAReceive) {
  Code(1).erase(Find(1, Instruction::kReceive, 1));
  EXPECT_TRUE(Rejected("a partner never issues it"));
}

TEST_F(VerifyTest, ARankThatSkipsACollective) {
  const auto last =
      std::find_if(Code(1).rbegin(), Code(1).rend(), std::mem_fn(&Instruction::has_all_reduce));
  Code(1).erase(std::prev(last.base()));
  EXPECT_TRUE(Rejected("a partner never issues it"));
}

TEST_F(VerifyTest, DevicesThatDisagreeOnACollective) {
  proto::TaskSet& set = *plan_.mutable_task_sets(FindTask(0, "sum gradients")->run().task_set());
  proto::Task shorter = plan_.tasks(set.tasks(0));
  shorter.mutable_kernels()->RemoveLast();
  set.add_tasks(plan_.tasks_size());
  *plan_.add_tasks() = shorter;
  EXPECT_TRUE(Rejected("disagree on their collectives"));
}

TEST_F(VerifyTest, ABatchThatReadsWhatItWrites) {
  const proto::TaskSet& set = plan_.task_sets(FindTask(0, "sum gradients")->run().task_set());
  proto::Task& bucket = *plan_.mutable_tasks(set.tasks(0));
  *bucket.add_kernels() = proto::Kernel(bucket.kernels(1));
  EXPECT_TRUE(Rejected("in one batch overlap"));
}

TEST_F(VerifyTest, CrossedMessages) {
  Find(1, Instruction::kReceive, 0)->Swap(&*Find(1, Instruction::kReceive, 1));
  EXPECT_TRUE(Rejected("breaks the issue order"));
}

TEST_F(VerifyTest, BothEndsReceiveBeforeTheySend) {
  const auto receive = Find(0, Instruction::kReceive);
  std::rotate(Code(0).pointer_begin(), Code(0).pointer_begin() + (receive - Code(0).begin()),
              Code(0).pointer_begin() + (receive - Code(0).begin()) + 1);
  EXPECT_TRUE(Rejected("could deadlock"));
}

TEST_F(VerifyTest, PartnersOfDifferentSizes) {
  proto::Transfer::Part& part = *Find(0, Instruction::kSend)->mutable_send()->mutable_parts(0);
  proto::Route shorter = plan_.routes(part.route());
  shorter.mutable_pieces(0)->set_bytes(4);
  part.set_route(plan_.routes_size());
  *plan_.add_routes() = shorter;
  EXPECT_TRUE(Rejected("differs in kind, size or microbatch"));
}

TEST_F(VerifyTest, EveryWaitIsNeeded) {
  const proto::Plan whole = plan_;
  int removed = 0;
  for (int stage = 0; stage < 2; ++stage) {
    for (int skip = 0; Find(stage, Instruction::kWait, skip) != Code(stage).end(); ++skip) {
      const auto wait = Find(stage, Instruction::kWait, skip);
      // Another stream has waited for that event, and the next wait may be for that stream.
      const auto is_same = [&](const Instruction& other) {
        return other.has_wait() && other.wait() == wait->wait();
      };
      if (std::next(wait)->has_wait() && std::any_of(Code(stage).begin(), wait, is_same)) continue;
      Code(stage).erase(wait);
      EXPECT_TRUE(Rejected("buffer")) << "stage " << stage << ", wait " << skip;
      plan_ = whole;
      ++removed;
    }
  }
  EXPECT_GE(removed, 16);
}

TEST_F(VerifyTest, ABufferThatIsOverwrittenWhileItIsSent) {
  const int sent = Find(0, Instruction::kSend, 0)->send().parts(0).buffer();
  const int next = Find(0, Instruction::kSend, 1)->send().parts(0).buffer();
  auto& buffers =
      *FindTask(0, "forward of stage 0, microbatch 1")->mutable_run()->mutable_buffers();
  std::replace(buffers.begin(), buffers.end(), next, sent);
  EXPECT_TRUE(Rejected("while that is in flight"));
}

TEST_F(VerifyTest, ABackwardPassOnAnotherMicrobatchsActivations) {
  *FindTask(0, "backward of stage 0, microbatch 0")->mutable_run() =
      FindTask(0, "backward of stage 0, microbatch 1")->run();
  EXPECT_TRUE(Rejected("microbatch 1"));
}

TEST_F(VerifyTest, GradientsThatAreNeverZeroed) {
  Code(0).erase(FindTask(0, "prepare"));
  EXPECT_TRUE(Rejected("before that is written"));
}

TEST_F(VerifyTest, StateThatIsNeverCreated) {
  plan_.mutable_programs(0)->mutable_meshes(1)->clear_instructions();
  EXPECT_TRUE(Rejected("is never written on mesh 1"));
}

TEST_F(VerifyTest, AViewOutsideItsBuffer) {
  FirstProduct().mutable_outputs(0)->set_offset(1 << 30);
  EXPECT_TRUE(Rejected("reaches outside its buffer"));
}

TEST_F(VerifyTest, AKernelWithShapesThatDisagree) {
  FirstProduct().mutable_inputs(0)->set_shape(1, 1);
  EXPECT_TRUE(Rejected("does not fit its signature"));
}

TEST_F(VerifyTest, BuffersThatOverlap) {
  plan_.mutable_meshes(0)->mutable_buffers(1)->set_offset(0);
  EXPECT_TRUE(Rejected("overlaps"));
}

TEST_F(VerifyTest, TooLittleMemory) {
  plan_.mutable_meshes(0)->set_memory_bytes(ArenaBytes(plan_.meshes(0)) - 1);
  EXPECT_TRUE(Rejected("each device needs"));
}

TEST_F(VerifyTest, TheOldestFormatThatOpensIs3) {
  for (proto::Mesh& mesh : *plan_.mutable_meshes()) {
    mesh.clear_shape();
    mesh.set_old_columns(1);
  }
  std::string bytes = PlanAccess::Serialize(plan_);
  bytes[8] = 3;
  EXPECT_OK(PlanAccess::Parse(bytes));
  bytes[8] = 2;
  EXPECT_TRUE(IsRefused(PlanAccess::Parse(bytes), "format version 2"));
}

TEST_F(VerifyTest, ADamagedOrNewerFile) {
  std::string bytes = PlanAccess::Serialize(plan_);
  EXPECT_OK(PlanAccess::Parse(bytes));
  EXPECT_TRUE(IsRefused(PlanAccess::Parse(bytes.substr(0, bytes.size() / 2)), "truncated"));
  bytes[8] = 99;
  EXPECT_TRUE(IsRefused(PlanAccess::Parse(bytes), "format version 99"));
}

}  // namespace
}  // namespace pipeshard
