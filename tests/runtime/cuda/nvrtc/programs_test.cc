// The real NVRTC compiles the elementwise programs of real models. It needs no GPU.
#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <future>
#include <nlohmann/json.hpp>
#include <set>

#include "pipeshard/base/safetensors.h"
#include "pipeshard/base/status.h"
#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/gpt.h"
#include "pipeshard/compiler/onnx.h"
#include "pipeshard/mesh/cluster_file.h"
#include "pipeshard/plan/kernels/functions.h"
#include "pipeshard/plan/query/plan_access.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/cuda/kernels/elementwise/compiler.h"
#include "pipeshard/runtime/cuda/kernels/elementwise/prelude.h"
#include "pipeshard/runtime/cuda/kernels/elementwise/source.h"
#include "tests/support/status_matchers.h"

namespace pipeshard::cuda {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

VirtualMesh Gpus(int count) {
  return VirtualMesh::Create(PresetCluster("h100-80gb", 1, count).value()).value();
}

class Programs {
 public:
  void AddModel(Training training) {
    const Parallelism whole = {.stages = 1, .microbatches = 1};
    for (const Precision precision : {Precision::kFloat32, Precision::kBFloat16}) {
      AddPlan(CompileInference({training.model, precision}, Gpus(1), whole));
      training.precision = precision;
      AddPlan(Compile(training, Gpus(1), whole));
    }
    training.precision = Precision::kFloat8;
    AddPlan(Compile(training, Gpus(1), whole));
    training.precision = Precision::kFloat32;
    training.optimizer = Sgd{};
    AddPlan(Compile(training, Gpus(4),
                    {.stages = 2, .microbatches = 2, .sharding = Sharding::kTensor}));
  }

  void AddPlan(const absl::StatusOr<Plan>& compiled) {
    ASSERT_OK(compiled);
    const proto::Plan& plan = PlanAccess::Message(*compiled);
    for (const proto::Program& program : plan.programs()) {
      for (int mesh = 0; mesh < plan.meshes_size(); ++mesh) {
        for (const proto::Instruction& instruction : program.meshes(mesh).instructions()) {
          if (instruction.has_run()) AddTasks(plan, mesh, instruction.run().task_set());
        }
      }
    }
  }

  size_t size() const { return bodies_.size(); }

  std::string Unit() const {
    std::string unit = kProgramPrelude;
    int number = 0;
    for (const std::string& body : bodies_) {
      unit += ProgramSource{body}.Definition("program" + std::to_string(number++));
    }
    return unit;
  }

 private:
  void AddTasks(const proto::Plan& plan, int mesh, int set) {
    for (int position = 0; position < plan.meshes(mesh).devices_size(); ++position) {
      const proto::Task& task = plan.tasks(TaskAt(plan.task_sets(set), position));
      for (const proto::Kernel& kernel : task.kernels()) {
        if (kernel.has_elementwise()) Add(kernel);
        if (kernel.has_take_tile()) Add(CopyOfTile(kernel, PlaceIn(plan.meshes(mesh), position)));
      }
    }
  }

  void Add(const proto::Kernel& kernel) {
    if (NumElements(kernel.outputs(0).shape()) == 0) return;
    bodies_.insert(WriteProgram(kernel).parameters_and_body);
  }

  std::set<std::string> bodies_;
};

absl::StatusOr<Training> TrainingOfCase(const std::filesystem::path& folder) {
  const nlohmann::json flags = nlohmann::json::parse(std::ifstream(folder / "case.json"))["flags"];
  OnnxOptions options = {.batch = flags["batch"].get<int64_t>()};
  ASSIGN_OR_RETURN(const InputFile data, InputFile::Open(folder / "data.safetensors"));
  ASSIGN_OR_RETURN(const StoredTensors tensors, ReadSafetensorsHeader(data));
  for (const auto& [name, tensor] : tensors) options.data_shapes[name] = tensor.type.shape;
  ASSIGN_OR_RETURN(Graph model, ImportOnnx(folder / "model.onnx", options));
  return Training{.model = std::move(model),
                  .loss = flags["loss"] == "mse" ? Loss(MeanSquaredError{}) : Loss(CrossEntropy{}),
                  .clip_norm = 1,
                  .freeze = flags.value("freeze", "")};
}

absl::StatusOr<std::string> CompileFor(int architecture, const std::string& source) {
  ASSIGN_OR_RETURN(const SourceCompiler compiler, SourceCompiler::For(architecture));
  return compiler.Compile(source);
}

TEST(NvrtcTest, CompilesEveryProgramOfTheReferenceCasesAndOfGpt) {
  Programs programs;
  for (const auto& entry : std::filesystem::directory_iterator(PIPESHARD_CASES_DIR)) {
    if (!std::filesystem::exists(entry.path() / "case.json")) continue;
    SCOPED_TRACE(entry.path());
    ASSERT_OK_AND_ASSIGN(Training training, TrainingOfCase(entry.path()));
    programs.AddModel(std::move(training));
  }
  ASSERT_GT(programs.size(), 0);
  ASSERT_OK_AND_ASSIGN(const Graph gpt, BuildGpt({.layers = 2}, 8));
  programs.AddModel({gpt, NextToken{}});
  for (const Sharding sharding : {Sharding::kZero1, Sharding::kZero3}) {
    programs.AddPlan(Compile(
        {.model = gpt, .loss = NextToken{}, .optimizer = Lamb{}, .precision = Precision::kBFloat16},
        Gpus(3), {.stages = 1, .microbatches = 1, .sharding = sharding}));
  }
  std::printf("%zu distinct programs\n", programs.size());

  const std::string unit = programs.Unit();
  auto for_a100 = std::async(std::launch::async, CompileFor, 80, unit);
  for (const absl::StatusOr<std::string>& code : {CompileFor(90, unit), for_a100.get()}) {
    ASSERT_OK(code);
    EXPECT_EQ(code->substr(1, 3), "ELF");
    EXPECT_NE(code->find("program" + std::to_string(programs.size() - 1)), std::string::npos);
  }
}

// It passes each type through every function that the prelude or CUDA has to supply.
proto::Kernel EveryFunction(proto::ElementType type) {
  proto::Kernel kernel;
  proto::View& view = *kernel.add_inputs();
  view.set_type(type);
  view.add_shape(64);
  view.add_strides(1);
  *kernel.add_outputs() = view;
  proto::Elementwise& program = *kernel.mutable_elementwise();
  std::vector<DType> types = {ComputeType(ToDType(type))};
  for (int number = proto::Function_MIN; number <= proto::Function_MAX; ++number) {
    const auto function = static_cast<proto::Function>(number);
    // Values 1 to 3 are the constants of the three types.
    for (const std::vector<int>& operands :
         std::vector<std::vector<int>>{{}, {0}, {0, 0}, {3, 0, 0}}) {
      for (const DType result : {DType::kFloat32, DType::kInt64, DType::kBool}) {
        std::vector<DType> given;
        for (const int operand : operands) given.push_back(types[operand]);
        if (!FunctionAccepts(function, given, result)) continue;
        proto::Elementwise::Step& step = *program.add_steps();
        step.set_function(function);
        step.set_type(ToProto(result));
        step.mutable_operands()->Assign(operands.begin(), operands.end());
        types.push_back(result);
      }
    }
  }
  program.add_results(0);
  return kernel;
}

TEST(NvrtcTest, CompilesEveryFunctionAndTypeWithEitherWidthOfIndex) {
  std::string unit = kProgramPrelude;
  for (const proto::ElementType type : {proto::FLOAT32, proto::INT64, proto::BOOL, proto::BFLOAT16,
                                        proto::FLOAT8_E4M3, proto::FLOAT8_E5M2}) {
    const std::string name = proto::ElementType_Name(type);
    unit += WriteProgram(EveryFunction(type)).Definition("narrow_" + name);
    unit += WriteProgram(EveryFunction(type), /*narrow_positions=*/0).Definition("wide_" + name);
  }
  for (const int architecture : {80, 90}) EXPECT_OK(CompileFor(architecture, unit));
}

TEST(NvrtcTest, GivesPtxWithWideAccessesForAnUnknownGpu) {
  for (const proto::ElementType type : {proto::FLOAT32, proto::BFLOAT16}) {
    const std::string source = kProgramPrelude + WriteProgram(EveryFunction(type)).Definition("f");
    ASSERT_OK_AND_ASSIGN(const std::string ptx, CompileFor(99, source));
    EXPECT_THAT(ptx, HasSubstr(".target sm_90"));
    EXPECT_THAT(ptx, ContainsRegex("ld.global.v4.[buf]32"));
    EXPECT_THAT(ptx, ContainsRegex("st.global.v4.[buf]32"));
    EXPECT_THAT(ptx, Not(HasSubstr(".local")));
    EXPECT_EQ(ptx.back(), '\0');
  }
}

TEST(NvrtcTest, SaysWhyItCannotCompile) {
  EXPECT_THAT(CompileFor(90, "int x = missing;").status().ToString(), HasSubstr("\"missing\""));
  EXPECT_THAT(CompileFor(70, "").status().ToString(), HasSubstr("as old as sm_70"));
}

}  // namespace
}  // namespace pipeshard::cuda
