// Checkpoints of real plans, on real worker processes.
#include <cmath>
#include <cstring>
#include <filesystem>
#include <random>
#include <set>

#include "pipeshard/base/safetensors.h"
#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/gpt.h"
#include "pipeshard/compiler/ops.h"
#include "pipeshard/launcher/job.h"
#include "pipeshard/launcher/process/worker_program.h"
#include "pipeshard/plan/state/checkpoint_manifest.h"
#include "pipeshard/plan/state/checkpoint_tiles.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/status_matchers.h"
#include "tests/support/whole_safetensors.h"

namespace pipeshard {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Pointwise;

std::string BytesOf(const std::string& path) {
  const InputFile file = InputFile::Open(path).value();
  return file.Read(0, file.size()).value();
}

void FlipByte(const std::string& path, int64_t from_end) {
  std::string bytes = BytesOf(path);
  bytes[bytes.size() - from_end] ^= 1;
  ASSERT_OK(WriteFileAtomically(path, bytes));
}

Tensor Wave(const Shape& shape, float phase) {
  Tensor tensor(TensorType{DType::kFloat32, shape});
  for (float& value : tensor.elements<float>()) value = std::sin(phase++);
  return tensor;
}

// Two layers on two hosts, which split the weights and the optimizer's state.
Plan SmallPlan(const Optimizer& optimizer = AdamW{.lr = 0.1}, int64_t batch = 4,
               int64_t width = 6) {
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {batch, 4}});
  const Value hidden = Tanh(Linear(x, graph.Weight("a", {width, 4}, {.deviation = 0.5})));
  graph.Output("y", Linear(hidden, graph.Weight("b", {2, width}, {.deviation = 0.5})));
  return Compile({graph, MeanSquaredError{}, optimizer}, VirtualMesh::Local({.hosts = 2}).value(),
                 {.stages = 1, .microbatches = 1, .sharding = Sharding::kZero3})
      .value();
}

Plan GptPlan(int hosts, int devices, const Parallelism& parallelism,
             Precision precision = Precision::kFloat32) {
  const Training training = {.model = BuildGpt({2, 16, 4, 8, 21}, 4).value(),
                             .loss = NextToken{},
                             .optimizer = AdamW{.lr = 0.01, .epsilon = 1e-4},
                             .precision = precision};
  return Compile(training, VirtualMesh::Local({hosts, devices}).value(), parallelism).value();
}

// Each step has a batch of its own, which suits both models. Returns the losses.
std::vector<float> Train(Job& job, int steps, bool is_gpt = false) {
  std::vector<float> losses;
  for (int i = 0; i < steps; ++i) {
    std::mt19937 random(job.steps());
    Tensor tokens(TensorType{DType::kInt64, {4, 8}});
    for (int64_t& token : tokens.elements<int64_t>()) token = static_cast<int64_t>(random() % 21);
    const auto phase = static_cast<float>(job.steps());
    const NamedTensors batch =
        is_gpt ? NamedTensors{{"input_ids", tokens}}
               : NamedTensors{{"x", Wave({4, 4}, phase)}, {"labels", Wave({4, 2}, -phase)}};
    losses.push_back(static_cast<float>(job.Step(batch).value().loss));
  }
  return losses;
}

class CheckpointTest : public testing::Test {
 protected:
  LaunchOptions Resuming() const { return {.checkpoints = {.folder = folder_, .resume = true}}; }
  std::string File(int step, const std::string& name) const {
    return absl::StrCat(folder_, "/step-0000000", step, "/", name);
  }
  std::set<std::string> Entries() const {
    std::set<std::string> names;
    for (const auto& entry : fs::directory_iterator(folder_)) names.insert(entry.path().filename());
    return names;
  }
  // Saves after each step.
  std::vector<float> SaveSteps(int steps) {
    Job job = Launch(plan_, {.checkpoints = {.folder = folder_}}).value();
    std::vector<float> losses;
    for (int step = 0; step < steps; ++step) {
      losses.push_back(Train(job, 1)[0]);
      EXPECT_OK(job.SaveCheckpoint());
    }
    return losses;
  }

  const ScratchFolder scratch_;
  const std::string folder_ = scratch_.Path("saved");
  const Plan plan_ = SmallPlan();
};

TEST_F(CheckpointTest, ARateThatIsLeftOutIsTheCheckpoints) {
  LaunchOptions options = Resuming();
  for (const std::optional<double> given : {std::optional(0.003), std::optional<double>(), {}}) {
    options.lr = given;
    ASSERT_OK_AND_ASSIGN(Job job, Launch(SmallPlan(), options));
    EXPECT_EQ(job.Step({{"x", Wave({4, 4}, 0)}, {"labels", Wave({4, 2}, 1)}})->lr, 0.003);
    ASSERT_OK(job.SaveCheckpoint());
  }
}

TEST_F(CheckpointTest, OneOfAStepThatWasNotFiniteReplacesNoOther) {
  ASSERT_OK_AND_ASSIGN(Job job,
                       Launch(SmallPlan(), {.checkpoints = {.folder = folder_, .keep = 1}}));
  Train(job, 1);
  ASSERT_OK(job.SaveCheckpoint());
  ASSERT_OK(job.Step({{"x", Wave({4, 4}, NAN)}, {"labels", Wave({4, 2}, 1)}}));
  ASSERT_OK(job.SaveCheckpoint());
  EXPECT_THAT(Entries(), ElementsAre(".lock", "step-00000001", "step-00000002"));
}

TEST_F(CheckpointTest, AdamWSavedOnTwoDevicesResumesOnFourAndOnOne) {
  const Plan two = GptPlan(2, 1, {.stages = 1, .sharding = Sharding::kTensor});
  LaunchOptions options = Resuming();
  options.rate_schedule = {2, RateSchedule::Decay::kCosine, 8};
  std::vector<float> losses;
  {
    ASSERT_OK_AND_ASSIGN(Job job, Launch(two, options));
    EXPECT_THAT(job.notes(), ElementsAre(HasSubstr("starts afresh")));
    Train(job, 3, true);
    ASSERT_OK(job.SaveCheckpoint());
    ASSERT_OK(job.SaveWeights(scratch_.Path("third")));
    losses = Train(job, 3, true);
    ASSERT_OK(job.SaveWeights(scratch_.Path("sixth")));
  }
  ASSERT_OK(ExtractWeights(folder_, scratch_.Path("extracted")));
  EXPECT_TRUE(BytesOf(scratch_.Path("extracted")) == BytesOf(scratch_.Path("third")));
  {
    ASSERT_OK_AND_ASSIGN(Job job, Launch(two, options));
    EXPECT_THAT(job.notes(), IsEmpty());
    EXPECT_EQ(Train(job, 3, true), losses);
    ASSERT_OK(job.SaveWeights(scratch_.Path("resumed")));
    EXPECT_TRUE(BytesOf(scratch_.Path("resumed")) == BytesOf(scratch_.Path("sixth")));
  }
  ASSERT_OK_AND_ASSIGN(const NamedTensors expected, ReadSafetensors(scratch_.Path("sixth")));
  for (const Plan& other :
       {GptPlan(1, 1, {}), GptPlan(2, 2, {.stages = 2, .sharding = Sharding::kZero1}),
        GptPlan(2, 2,
                {.sharding = Sharding::kZero3,
                .meshes = {{2, 2}},
                .column_sharding = Sharding::kTensor})}) {
    ASSERT_OK_AND_ASSIGN(Job job, Launch(other, options));
    EXPECT_EQ(job.steps(), 3);
    EXPECT_THAT(Train(job, 3, true), Pointwise(FloatNear(1e-5), losses));
    ASSERT_OK_AND_ASSIGN(const NamedTensors weights, job.Weights());
    for (const auto& [name, weight] : expected) {
      EXPECT_THAT(weights.at(name).elements<float>(),
                  Pointwise(FloatNear(1e-5), weight.elements<float>()))
          << name;
    }
  }
}

TEST_F(CheckpointTest, KeepsTheScalesOfFloat8AndAllowsAnotherPrecision) {
  const Plan float8 = GptPlan(2, 1, {.stages = 2}, Precision::kFloat8);
  std::vector<float> losses;
  {
    ASSERT_OK_AND_ASSIGN(Job job, Launch(float8, Resuming()));
    Train(job, 3, true);
    ASSERT_OK(job.SaveCheckpoint());
    losses = Train(job, 2, true);
  }
  {
    ASSERT_OK_AND_ASSIGN(Job job, Launch(float8, Resuming()));
    EXPECT_EQ(Train(job, 2, true), losses);
  }
  {
    ASSERT_OK_AND_ASSIGN(Job job, Launch(GptPlan(1, 1, {}), Resuming()));
    EXPECT_THAT(job.notes(), ElementsAre(HasSubstr("trained in fp8")));
    EXPECT_NEAR(Train(job, 1, true)[0], losses[0], 0.03);
    ASSERT_OK(job.SaveCheckpoint());
  }
  ASSERT_OK_AND_ASSIGN(Job job, Launch(float8, Resuming()));
  EXPECT_NEAR(Train(job, 1, true)[0], losses[1], 0.03);
}

TEST_F(CheckpointTest, KeepsTheNewestAndPassesOverEachKindOfDamage) {
  const std::vector<float> losses = SaveSteps(5);
  EXPECT_THAT(Entries(), ElementsAre(".lock", "step-00000003", "step-00000004", "step-00000005"));
  scratch_.Write("saved/step-00000006.partial/host-0.safetensors", "as a kill leaves it");
  FlipByte(File(5, "manifest"), 9);
  FlipByte(File(4, "host-1.safetensors"), 1);
  ASSERT_OK_AND_ASSIGN(const auto notes, ExtractWeights(folder_, scratch_.Path("weights")));
  EXPECT_THAT(notes, testing::Contains(HasSubstr("step-00000005 is damaged")));
  {
    ASSERT_OK_AND_ASSIGN(Job job, Launch(plan_, Resuming()));
    EXPECT_THAT(job.notes(), ElementsAre(AllOf(HasSubstr(File(4, "host-1.safetensors")),
                                               HasSubstr("fails its checksum")),
                                         HasSubstr(File(5, "manifest"))));
    EXPECT_THAT(Train(job, 1), ElementsAre(losses[3]));
    ASSERT_OK(job.SaveCheckpoint());
  }
  EXPECT_THAT(Entries(), ElementsAre(".lock", "step-00000003", "step-00000004",
                                     "step-00000004.damaged", "step-00000005.damaged"));
  fs::resize_file(File(4, "host-0.safetensors"), fs::file_size(File(4, "host-0.safetensors")) - 1);
  FlipByte(File(3, "host-0.safetensors"), 1);
  const std::set<std::string> before = Entries();
  EXPECT_TRUE(IsRefused(Launch(plan_, Resuming()), "every checkpoint is damaged"));
  EXPECT_EQ(Entries(), before);
}

TEST_F(CheckpointTest, RefusesAnotherRunAndDeletesNothing) {
  SaveSteps(1);
  scratch_.Write("saved/step-00000002.partial/manifest", "");
  const std::set<std::string> before = Entries();
  EXPECT_TRUE(IsRefused(Launch(plan_, {.checkpoints = {.folder = folder_}}), "is not empty"));
  EXPECT_TRUE(IsRefused(Launch(SmallPlan(Sgd{}), Resuming()), "is adamw there and sgd here"));
  EXPECT_TRUE(IsRefused(Launch(SmallPlan(AdamW{}, 8), Resuming()), "batch size is 4 there and 8"));
  EXPECT_TRUE(
      IsRefused(Launch(SmallPlan(AdamW{}, 4, 8), Resuming()), "'a' is [6,4] there and [8,4]"));
  LaunchOptions options = Resuming();
  options.seed = 7;
  options.checkpoints.identity = {{"data", "book.txt"}};
  EXPECT_TRUE(IsRefused(Launch(plan_, options),
                        "'data' is absent there and book.txt here; the seed is 0 there and 7"));
  EXPECT_TRUE(IsRefused(Launch(plan_, {.checkpoints = {File(1, ""), true}}), "is one checkpoint"));
  EXPECT_TRUE(IsRefused(Launch(plan_, {.checkpoints = {File(1, "manifest")}}), "cannot write"));
  EXPECT_TRUE(IsRefused(ExtractWeights(folder_, File(1, "manifest")), "inside a checkpoint"));
  EXPECT_EQ(Entries(), before);

  ASSERT_OK_AND_ASSIGN(const Job holder, Launch(plan_, Resuming()));
  EXPECT_TRUE(IsRefused(Launch(plan_, Resuming()), "another job holds"));
}

TEST_F(CheckpointTest, AFailedSaveLeavesTheJobAndTheLastCheckpoint) {
  const std::vector<float> losses = SaveSteps(3);
  fs::remove_all(File(3, ""));
  fs::remove_all(File(2, ""));
  // These workers can write no byte to a file.
  LaunchOptions options = Resuming();
  options.transport = TransportKind::kGrpc;
  options.worker_program =
      scratch_.Write("worker", absl::StrCat("#!/bin/sh\ntrap '' XFSZ\nulimit -f 0\nexec '",
                                            WorkerProgram(""), "' \"$@\"\n"));
  fs::permissions(options.worker_program, fs::perms::owner_all);
  ASSERT_OK_AND_ASSIGN(Job job, Launch(plan_, options));
  Train(job, 1);
  const absl::Status status = job.SaveCheckpoint().status();
  EXPECT_TRUE(absl::IsDataLoss(status));
  EXPECT_THAT(status.ToString(), HasSubstr("step-00000002.partial/host-"));
  EXPECT_THAT(Entries(), ElementsAre(".lock", "step-00000001"));
  EXPECT_THAT(Train(job, 1), ElementsAre(losses[2]));
}

TEST_F(CheckpointTest, AManifestMustBeWellFormedAndOfThisFormat) {
  SaveSteps(1);
  ASSERT_OK_AND_ASSIGN(const proto::Manifest good, ReadManifest(File(1, "")));
  std::string later = BytesOf(File(1, "manifest"));
  const std::vector<void (*)(proto::Manifest::Tensor&)> faults = {
      [](auto& tensor) { tensor.mutable_tiles()->RemoveLast(); },
      [](auto& tensor) { *tensor.mutable_tiles(1) = tensor.tiles(0); },
      [](auto& tensor) { tensor.mutable_tiles(0)->set_file(9); },
      [](auto& tensor) { tensor.mutable_tiles(0)->clear_checksums(); },
      [](auto& tensor) { tensor.mutable_splits(0)->set_size(0); },
      [](auto& tensor) { tensor.set_shape(0, int64_t{1} << 62); }};
  for (const auto fault : faults) {
    proto::Manifest bad = good;
    fault(*bad.mutable_tensors(0));
    ASSERT_OK(WriteManifest(File(1, ""), bad));
    EXPECT_TRUE(IsRefused(ExtractWeights(folder_, scratch_.Path("weights")), "'a' is malformed"));
  }
  fs::resize_file(File(1, "manifest"), kMaxManifestBytes + 1);
  EXPECT_TRUE(IsRefused(ExtractWeights(folder_, scratch_.Path("weights")), "larger than"));

  later[16] = 2;
  const uint64_t hash = Fingerprint(later.substr(16));
  std::memcpy(&later[8], &hash, sizeof(hash));
  ASSERT_OK(WriteFileAtomically(File(1, "manifest"), later));
  EXPECT_TRUE(IsRefused(Launch(plan_, Resuming()), "format version 2"));
}

// Its files are never written again: each later release must open them as they are.
TEST_F(CheckpointTest, OpensFormatVersion1) {
  const std::string fixture = PIPESHARD_CASES_DIR "/../launcher/checkpoint_v1";
  Job unbroken =
      Launch(plan_, {.weights = {{"a", Wave({6, 4}, 0)}, {"b", Wave({2, 6}, 1)}}}).value();
  Train(unbroken, 2);
  ASSERT_OK(ExtractWeights(fixture, scratch_.Path("weights")));
  ASSERT_OK_AND_ASSIGN(const NamedTensors stored, ReadSafetensors(scratch_.Path("weights")));
  ASSERT_OK_AND_ASSIGN(const NamedTensors weights, unbroken.Weights());
  EXPECT_THAT(stored.at("a").elements<float>(),
              Pointwise(FloatNear(1e-5), weights.at("a").elements<float>()));
  fs::copy(fixture, folder_, fs::copy_options::recursive);
  ASSERT_OK_AND_ASSIGN(Job job, Launch(plan_, Resuming()));
  EXPECT_THAT(Train(job, 3), Pointwise(FloatNear(1e-5), Train(unbroken, 3)));
}

// The tensor has several pieces, and no tile ends where a piece or a checksum does.
TEST_F(CheckpointTest, AStridedTileIsReadFromOnlyTheTilesThatOverlapIt) {
  const Tensor whole = Wave({1501, 1503}, 0);
  const auto cut = [&](const TileRanges& ranges) {
    Tensor tile(TileEntry("w", whole.type(), ranges).type);
    StateTile(whole.type(), ranges).Cut({0, 1501 * 1503}, whole.bytes(), tile.bytes());
    return tile;
  };
  proto::Manifest manifest;
  proto::Manifest::Tensor& tensor = *manifest.add_tensors();
  tensor.set_type("F32");
  tensor.mutable_shape()->Add(whole.shape().begin(), whole.shape().end());
  proto::Manifest::Split& split = *tensor.add_splits();
  split.set_dim(1);
  split.set_size(167);
  split.set_inner(3);
  for (const Interval held : {Interval{0, 160}, Interval{160, 167}}) {
    proto::Manifest::Tile& tile = *tensor.add_tiles();
    tile.set_file(manifest.files_size());
    tile.add_begins(held.begin);
    tile.add_ends(held.end);
    manifest.add_files(absl::StrCat(held.begin));
    const Tensor values = cut(RangesOf(tensor, tile));
    const auto read = [&](int, Interval elements) {
      const auto part = values.elements<float>().subspan(elements.begin, elements.size());
      return absl::StatusOr<Tensor>(Tensor::Floats({elements.size()}, {part.begin(), part.end()}));
    };
    ASSERT_OK_AND_ASSIGN(
        const auto checksums,
        WriteTileFile(scratch_.Path(absl::StrCat(held.begin)), {EntryOf(tensor, tile)}, read));
    tile.mutable_checksums()->Add(checksums.begin(), checksums.end());
  }
  const auto reads_back = [&](const TileRanges& ranges) {
    std::string bytes;
    const auto append = [&](int64_t first_element, const Tensor& piece) {
      EXPECT_EQ(first_element * 4, std::ssize(bytes));
      absl::StrAppend(&bytes, AsText(piece.bytes()));
      return absl::OkStatus();
    };
    return CheckpointReader(scratch_.Path(""), manifest).Read(tensor, ranges, append).ok() &&
           bytes == AsText(cut(ranges).bytes());
  };
  EXPECT_TRUE(reads_back({}));
  EXPECT_TRUE(reads_back({{0, 79, 19, {30, 78}}, {1, 501, 1, {7, 499}}}));
  fs::remove(scratch_.Path("160"));
  EXPECT_TRUE(reads_back({{1, 167, 3, {0, 160}}}));
  EXPECT_TRUE(reads_back({{1, 501, 1, {7, 480}}}));
  EXPECT_FALSE(reads_back({{1, 501, 1, {7, 481}}}));
}

}  // namespace
}  // namespace pipeshard
