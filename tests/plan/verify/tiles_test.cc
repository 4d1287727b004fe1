// Each test plants one fault in a good plan that was written by hand.
#include "pipeshard/plan/verify/verify.h"
#include "tests/runtime/support/plan_builder.h"
#include "tests/support/status_matchers.h"
#include "tests/support/two_axes.h"

namespace pipeshard {
namespace {

using enum PlanBuilder::Buffer;
using Kind = proto::Collective;

// Whether the plan is good, and is refused for that reason once `plant` has changed it.
testing::AssertionResult Catches(PlanBuilder plan, const std::string& reason,
                                 const std::function<void(proto::Plan&)>& plant) {
  const absl::Status before = Verify(plan.message());
  if (!before.ok()) return testing::AssertionFailure() << "the good plan is refused: " << before;
  plant(plan.message());
  return IsRefused(Verify(plan.message()), reason);
}

proto::MeshProgram& Code(proto::Plan& plan, int mesh) {
  return *plan.mutable_programs(1)->mutable_meshes(mesh);
}

proto::Instruction& Find(proto::Plan& plan, int mesh, const std::string& description) {
  for (proto::Instruction& instruction : *Code(plan, mesh).mutable_instructions()) {
    if (Describe(plan, instruction) == description) return instruction;
  }
  std::abort();
}

// On a 2x2 mesh, each device counts its tile of 3 rows, which have 2 or 1 values by its column. Its
// column gathers them, and then its row takes a maximum.
PlanBuilder Gathering() {
  PlanBuilder plan({4}, {{0, 1, 2, 3}}, 16);
  plan.SetColumns(0, 2);
  plan.Run(0, "gather", [](const MeshPlace& place) {
    const proto::Kernel gather =
        CollectiveAt(place, Kind::ALL_GATHER, TilesAlong(kRowAxis, 3), 2 - place.Rank(kColumnAxis),
                     DenseView(kFirst, {}), DenseView(kSecond, {}));
    proto::Kernel max = CollectiveAt(place, Kind::ALL_REDUCE, TilesAlong(kColumnAxis, 3), 1,
                                     DenseView(kSecond, {}), DenseView(kState, {}));
    max.mutable_collective()->set_takes_max(true);
    return std::vector{Counting(gather.inputs(0)), gather, max};
  });
  return plan;
}

proto::Kernel& KernelAt(proto::Plan& plan, int position, int kernel) {
  return *plan.mutable_tasks(plan.task_sets(0).tasks(position))->mutable_kernels(kernel);
}

TEST(VerifyTilesTest, DevicesThatDisagree) {
  const std::string reason = "disagree on their collectives";
  EXPECT_TRUE(Catches(Gathering(), "devices 1 and 3 " + reason, [](proto::Plan& plan) {
    KernelAt(plan, 3, 1) = CollectiveAt({{2, 2}, 3}, Kind::ALL_GATHER, TilesAlong(kRowAxis, 3), 2,
                                        DenseView(kFirst, {}), DenseView(kSecond, {}));
  }));
  EXPECT_TRUE(Catches(Gathering(), "devices 2 and 3 " + reason, [](proto::Plan& plan) {
    KernelAt(plan, 3, 2).mutable_inputs(0)->set_type(proto::BFLOAT16);
    KernelAt(plan, 3, 2).mutable_outputs(0)->set_type(proto::BFLOAT16);
  }));
  EXPECT_TRUE(Catches(Gathering(), reason, [](proto::Plan& plan) {
    KernelAt(plan, 1, 2).mutable_collective()->set_takes_max(false);
  }));
  EXPECT_TRUE(Catches(Gathering(), reason, [](proto::Plan& plan) {
    KernelAt(plan, 1, 1).mutable_collective()->set_runs_beside(true);
  }));
  EXPECT_TRUE(Catches(Gathering(), reason,
                      [](proto::Plan& plan) { KernelAt(plan, 2, 1).Swap(&KernelAt(plan, 2, 2)); }));
  EXPECT_TRUE(Catches(Gathering(), reason, [](proto::Plan& plan) {
    plan.mutable_tasks(plan.task_sets(0).tasks(3))->Clear();
  }));
}

// Two devices have 2 and 1 of 3 columns, and trade them for 3 and 2 of 5 rows.
PlanBuilder Trading() {
  PlanBuilder plan({2}, {{0, 1}}, 16);
  plan.Run(0, "trade", [](const MeshPlace& place) {
    const proto::Kernel trade = AllToAllAt(place, TilesAlong(kRowAxis, 5), 3, 1,
                                           DenseView(kFirst, {}), DenseView(kState, {}));
    return std::vector{Counting(trade.inputs(0)), trade};
  });
  return plan;
}

TEST(VerifyTilesTest, AnAllToAllMustAgreeOnBothFactors) {
  const auto trade_of_second = [](int64_t rows, int64_t columns) {
    return [=](proto::Plan& plan) {
      KernelAt(plan, 1, 1) = AllToAllAt({{2}, 1}, TilesAlong(kRowAxis, rows), columns, 1,
                                        DenseView(kFirst, {}), DenseView(kState, {}));
    };
  };
  EXPECT_TRUE(Catches(Trading(), "disagree on their collectives", trade_of_second(4, 3)));
  EXPECT_TRUE(Catches(Trading(), "disagree on their collectives", trade_of_second(5, 2)));
  EXPECT_TRUE(Catches(Trading(), "has a tile of",
                      [](proto::Plan& plan) { plan.mutable_task_sets(0)->set_tasks(1, 0); }));
  EXPECT_TRUE(Catches(Trading(), "overwrites its own input", [](proto::Plan& plan) {
    KernelAt(plan, 1, 1).mutable_outputs(0)->set_slot(kFirst);
  }));
}

TEST(VerifyTilesTest, ATaskForAnotherPlace) {
  EXPECT_TRUE(Catches(Gathering(), "has a tile of 2 on device 2, whose share of 3 is 1",
                      [](proto::Plan& plan) { plan.mutable_task_sets(0)->set_tasks(2, 0); }));
  EXPECT_TRUE(Catches(Gathering(), "cannot have the shape 2x3",
                      [](proto::Plan& plan) { plan.mutable_meshes(0)->set_shape(1, 3); }));
}

// Every kind of kernel that computes on a tile, for a tile of 3 classes or rows.
std::vector<proto::Kernel> KernelsOnATile(int64_t tile) {
  const proto::Tiles tiles = TilesAlong(kRowAxis, 3);
  const auto with_views = [](const std::vector<Shape>& inputs, int indices, const Shape& output) {
    proto::Kernel kernel;
    for (const Shape& shape : inputs) {
      *kernel.add_inputs() = DenseView(
          kState, shape, 0, kernel.inputs_size() == indices ? proto::INT64 : proto::FLOAT32);
    }
    *kernel.add_outputs() = DenseView(kFirst, output);
    return kernel;
  };
  std::vector kernels = {
      with_views({{1, 3, 1}}, -1, {1, tile, 1}), with_views({{1, tile, 1}, {1, 1}}, 1, {1, 1, 1}),
      with_views({{1, 1, 1}, {1, 1}}, 1, {1, tile, 1}), with_views({{1, tile}, {1}, {1}}, 1, {1}),
      with_views({{1}, {1, tile}, {1}, {1}}, 2, {1, tile})};
  *kernels[0].mutable_take_tile()->mutable_tiles() = tiles;
  *kernels[1].mutable_gather()->mutable_table() = tiles;
  *kernels[2].mutable_scatter_add()->mutable_table() = tiles;
  *kernels[3].mutable_cross_entropy()->mutable_classes() = tiles;
  *kernels[4].mutable_cross_entropy_gradient()->mutable_classes() = tiles;
  return kernels;
}

TEST(VerifyTilesTest, AKernelWithAnotherDevicesTile) {
  for (size_t kind = 0; kind < KernelsOnATile(1).size(); ++kind) {
    PlanBuilder good({2}, {{0, 1}}, 16);
    good.Run(0, "tile", [&](const MeshPlace& place) {
      return std::vector{KernelsOnATile(2 - place.position)[kind]};
    });
    EXPECT_TRUE(Catches(good, "has a tile of 2 on device 1", [](proto::Plan& plan) {
      plan.mutable_task_sets(0)->mutable_tasks()->RemoveLast();
    })) << kind;
  }
}

TEST(VerifyTilesTest, BadBatches) {
  EXPECT_TRUE(Catches(Gathering(), "along other axes", [](proto::Plan& plan) {
    KernelAt(plan, 0, 2).mutable_collective()->set_joins_previous(true);
  }));
  EXPECT_TRUE(Catches(Gathering(), "a batch that does not exist", [](proto::Plan& plan) {
    KernelAt(plan, 0, 1).mutable_collective()->set_joins_previous(true);
  }));
  EXPECT_TRUE(Catches(Gathering(), "two collectives in one batch overlap", [](proto::Plan& plan) {
    KernelAt(plan, 0, 2) = KernelAt(plan, 0, 1);
    KernelAt(plan, 0, 2).mutable_collective()->set_joins_previous(true);
  }));
  EXPECT_TRUE(Catches(Gathering(), "beside its task is in a batch", [](proto::Plan& plan) {
    KernelAt(plan, 0, 1).mutable_collective()->set_runs_beside(true);
    KernelAt(plan, 0, 2).mutable_collective()->set_joins_previous(true);
  }));
  EXPECT_TRUE(Catches(Gathering(), "overwrites its own input", [](proto::Plan& plan) {
    KernelAt(plan, 0, 1).mutable_outputs(0)->set_slot(kFirst);
  }));
}

TEST(VerifyTilesTest, OneDeviceThatWritesTooLittle) {
  EXPECT_TRUE(Catches(Gathering(), "before that is written on device 2", [](proto::Plan& plan) {
    KernelAt(plan, 2, 0) = Counting(DenseView(kFirst, {1}));
  }));
}

// Two devices send their columns of a [3,5] matrix to a third, which reads all of it.
PlanBuilder Joining() {
  PlanBuilder plan({3}, {{0, 1}, {2}}, 15);
  plan.Count(0, kFirst);
  plan.Transfer(0, kFirst, 1, kFirst,
                {Repeated(Piece(0, 0, 0, 0, 3), 2, 3, 5), Repeated(Piece(1, 0, 0, 3, 2), 2, 2, 5)});
  plan.Add(1, kFirst, kFirst, kState);
  return plan;
}

TEST(VerifyTilesTest, BadPieces) {
  const auto catches = [](const std::string& reason, const proto::Route::Piece& second) {
    return Catches(Joining(), reason,
                   [&](proto::Plan& plan) { *plan.mutable_routes(0)->mutable_pieces(1) = second; });
  };
  const std::string outside = "outside its mesh or its buffer";
  EXPECT_TRUE(catches("written on device 2", Repeated(Piece(1, 0, 0, 3, 1), 2, 2, 5)));
  EXPECT_TRUE(catches("written on device 2", Repeated(Piece(1, 0, 0, 3, 2), 1, 2, 5)));
  EXPECT_TRUE(catches("written on device 1", Repeated(Piece(1, 0, 10, 3, 2), 2, 2, 5)));
  EXPECT_TRUE(catches("overlap where they arrive", Repeated(Piece(1, 0, 0, 2, 2), 2, 2, 5)));
  EXPECT_TRUE(catches("overlap where they arrive", Repeated(Piece(1, 0, 0, 3, 2), 2, 2, 0)));
  EXPECT_TRUE(catches(outside, Repeated(Piece(1, 0, 0, 3, 2), 3, 2, 5)));
  EXPECT_TRUE(catches(outside, Repeated(Piece(1, 0, 0, 3, 2), 2, 8, 5)));
  EXPECT_TRUE(catches(outside, Repeated(Piece(2, 0, 0, 3, 2), 2, 2, 5)));
  EXPECT_TRUE(catches(outside, Repeated(Piece(1, 1, 0, 3, 2), 2, 2, 5)));
  EXPECT_TRUE(catches("malformed", Repeated(Piece(1, 0, 8, 3, 2), 2, -2, 5)));
  EXPECT_TRUE(catches("malformed", Repeated(Piece(1, 0, 0, 3, 2), -1, 2, 5)));
  EXPECT_TRUE(catches("malformed", Repeated(Piece(1, 0, 0, 3, 2), int64_t{1} << 55, 128, 128)));
}

TEST(VerifyTilesTest, TwoPartsForTheSameBytes) {
  EXPECT_TRUE(Catches(Joining(), "overlap where they arrive", [](proto::Plan& plan) {
    for (proto::Transfer* end : {Find(plan, 0, "send to mesh 1").mutable_send(),
                                 Find(plan, 1, "receive from mesh 0").mutable_receive()}) {
      *end->add_parts() = proto::Transfer::Part(end->parts(0));
    }
  }));
}

// Binds the slot that one task's first kernel writes to the buffer that another's does.
void WriteOver(proto::Plan& plan, const std::string& task, const std::string& victim) {
  const auto output_of = [&](const std::string& name) {
    const int index = plan.task_sets(Find(plan, 1, name).run().task_set()).tasks(0);
    return plan.tasks(index).kernels(0).outputs(0).slot();
  };
  Find(plan, 1, task).mutable_run()->set_buffers(output_of(task), output_of(victim));
}

TEST(VerifyTilesTest, StagesThatShareAMesh) {
  const PlanBuilder good = InterleavedPlan(/*microbatches=*/2, /*floats=*/4);
  EXPECT_TRUE(Catches(good, "(weight gradient of stage 1, microbatch 0): it reads buffer",
                      [](proto::Plan& plan) {
                        *Find(plan, 1, "weight gradient of stage 1, microbatch 0").mutable_run() =
                            Find(plan, 1, "weight gradient of stage 1, microbatch 1").run();
                      }));
  EXPECT_TRUE(Catches(good, "before that is written on device 1", [](proto::Plan& plan) {
    Find(plan, 1, "backward of stage 1, microbatch 1").set_record(-1);
  }));
  EXPECT_TRUE(Catches(good, "that nothing has read", [](proto::Plan& plan) {
    // Both stages save into one buffer, and the send between them no longer reads it.
    WriteOver(plan, "forward of stage 3, microbatch 0", "forward of stage 1, microbatch 0");
    proto::Transfer::Part& part =
        *Find(plan, 1, "send to mesh 0, microbatch 0").mutable_send()->mutable_parts(0);
    part.set_buffer(kState);
  }));
  EXPECT_TRUE(Catches(good, "stage 3 is on another mesh",
                      [](proto::Plan& plan) { plan.mutable_stages(3)->set_mesh(0); }));
  EXPECT_TRUE(Catches(good, "no such task or stage",
                      [](proto::Plan& plan) { plan.mutable_stages()->RemoveLast(); }));
  EXPECT_TRUE(Catches(good, "a stage is on no mesh",
                      [](proto::Plan& plan) { plan.mutable_stages(3)->set_mesh(2); }));
}

TEST(VerifyTilesTest, AGradientThatChangesWhileItIsSent) {
  PlanBuilder plan = InterleavedPlan(/*microbatches=*/1, /*floats=*/4);
  ASSERT_OK(Verify(plan.message()));
  plan.Count(0, kFirst);
  EXPECT_TRUE(IsRefused(Verify(plan.message()), "while that is in flight"));
}

// Three devices get rows 60 to 64, none, and 60 to 62, and read them.
PlanBuilder Feeding() {
  PlanBuilder plan({3}, {{0, 1, 2}}, 16);
  const std::vector<Interval> rows = {{0, 4}, {4, 4}, {0, 2}};
  plan.Feed(0, plan.AddInput(proto::FLOAT32), kInput, rows, 60);
  plan.Run(0, "read", [&](const MeshPlace& place) {
    const Shape shape = {rows[place.position].size()};
    return std::vector{
        Sum(DenseView(kInput, shape), DenseView(kInput, shape), DenseView(kState, shape))};
  });
  return plan;
}

TEST(VerifyTilesTest, BadFeeds) {
  const std::string outside = "a feed lies outside";
  EXPECT_TRUE(Catches(Feeding(), outside, [](proto::Plan& plan) {
    Code(plan, 0).mutable_feeds(0)->set_first_row(61);
  }));
  EXPECT_TRUE(Catches(Feeding(), outside, [](proto::Plan& plan) {
    Code(plan, 0).mutable_feeds(0)->set_first_row(0);
    plan.mutable_tilings(0)->set_ends(1, 21);
  }));
  EXPECT_TRUE(Catches(Feeding(), outside, [](proto::Plan& plan) {
    plan.mutable_tilings(0)->add_begins(0);
    plan.mutable_tilings(0)->add_ends(0);
  }));
  EXPECT_TRUE(Catches(Feeding(), "tiling is malformed",
                      [](proto::Plan& plan) { plan.mutable_tilings(0)->set_begins(2, 3); }));
  EXPECT_TRUE(Catches(Feeding(), "tiling is malformed",
                      [](proto::Plan& plan) { plan.mutable_tilings(0)->add_ends(3); }));
  EXPECT_TRUE(Catches(Feeding(), "written on device 2",
                      [](proto::Plan& plan) { plan.mutable_tilings(0)->set_begins(2, 1); }));
  EXPECT_TRUE(Catches(Feeding(), "two feeds fill buffer", [](proto::Plan& plan) {
    *Code(plan, 0).add_feeds() = proto::Feed(Code(plan, 0).feeds(0));
  }));
}

// The largest tile is [4,4], which fills the buffer.
PlanBuilder Sharded() {
  PlanBuilder plan({4}, {{0, 1, 2, 3}}, 16);
  plan.SetColumns(0, 2);
  plan.Shard(0, {7, 6}, {Factor(0, kRowAxis, 7), Factor(1, kColumnAxis, 3, 2)});
  return plan;
}

TEST(VerifyTilesTest, BadFactors) {
  const auto catches = [](const std::string& reason, const proto::Location::Factor& first) {
    return Catches(Sharded(), reason, [&](proto::Plan& plan) {
      *plan.mutable_state(0)->mutable_locations(0)->mutable_factors(0) = first;
    });
  };
  EXPECT_TRUE(catches("does not divide", Factor(0, kRowAxis, 2)));
  EXPECT_TRUE(catches("does not divide", Factor(0, kRowAxis, 7, 0)));
  EXPECT_TRUE(catches("does not divide", Factor(0, kRowAxis, 0)));
  EXPECT_TRUE(catches("does not divide", Factor(2, kRowAxis, 7)));
  EXPECT_TRUE(catches("does not divide", Factor(0, kRowAxis, int64_t{1} << 32, int64_t{1} << 32)));
  EXPECT_TRUE(catches("axes of its own", Factor(0, kBothAxes, 7)));
  EXPECT_TRUE(catches("axes of its own", Factor(0, kNoAxis, 7)));
  EXPECT_TRUE(catches("factors overlap", Factor(1, kRowAxis, 2, 3)));
  EXPECT_TRUE(catches("outside a state buffer", Factor(0, kRowAxis, 1)));
}

TEST(VerifyTilesTest, StateThatOverlaps) {
  EXPECT_TRUE(Catches(Sharded(), "overlaps other state",
                      [](proto::Plan& plan) { *plan.add_state() = proto::State(plan.state(0)); }));
}

TEST(VerifyTilesTest, ATileThatIsOnlyPartlyCreated) {
  PlanBuilder good = Sharded();
  good.message().mutable_state(0)->clear_source();
  good.Run(0, "create", [](const MeshPlace& place) {
    return std::vector{
        Counting(DenseView(kState, {4 - place.Rank(kRowAxis), 4 - 2 * place.Rank(kColumnAxis)}))};
  });
  good.message().mutable_programs(0)->mutable_meshes(0)->Swap(&good.code(0));
  EXPECT_TRUE(Catches(good, "'w0' is never written on mesh 0, device 1",
                      [](proto::Plan& plan) { plan.mutable_task_sets(0)->set_tasks(1, 3); }));
}

TEST(VerifyTilesTest, EachMeshHasItsOwnMemory) {
  PlanBuilder good = Joining();
  const int64_t bytes = ArenaBytes(good.message().meshes(1));
  good.message().mutable_meshes(1)->set_memory_bytes(bytes);
  EXPECT_TRUE(Catches(good, "mesh 1: each device needs", [&](proto::Plan& plan) {
    plan.mutable_meshes(1)->set_memory_bytes(bytes - 1);
  }));
}

}  // namespace
}  // namespace pipeshard
