// The `pipeshard` program: its flags, its help and its exit status.
#include <CLI/CLI.hpp>
#include <limits>
#include <new>

#include "pipeshard/launcher/cli/bench_flags.h"
#include "pipeshard/launcher/cli/commands.h"
#include "pipeshard/launcher/cli/console.h"
#include "pipeshard/launcher/cli/flag_values.h"
#include "pipeshard/launcher/cli/interrupt.h"
#include "pipeshard/launcher/cli/profile.h"

namespace pipeshard::cli {
namespace {

constexpr const char* kExamples = R"(Examples:
  pipeshard train gpt:layers=4,hidden=128 --data book.txt --mesh 2x1 --steps 300
  pipeshard train model.onnx --data data.safetensors --batch 32 --loss mse --save out.safetensors
  pipeshard compile model.onnx --batch 32 --mesh 2x2 --stages 2 -o model.plan
  pipeshard compile gpt:layers=24,hidden=2048 --mesh 2x8 --device a100-80gb --batch 64 -o gpt.plan
  pipeshard explain model.plan --html plan.html
  pipeshard run model.plan --data data.safetensors --steps 100 --lr 3e-4
  pipeshard bench all-reduce --mesh 2x1 --bytes 8 64KiB 1MiB

The exit status is 0 on success, 2 for bad usage or input, and 1 for a failure while running.)";

struct Arguments {
  CompileFlags compile;
  RunFlags run;
  ExplainFlags explain;
  ProfileOptions profile;
  BenchFlags bench;
  std::string plan;
  std::string listen;
};

template <typename T>
T ValueOrThrow(const std::string& flag, absl::StatusOr<T> value) {
  if (!value.ok()) throw CLI::ValidationError(flag, std::string(value.status().message()));
  return *std::move(value);
}

// A flag that may be given once, and whose text `parse` turns into `target`.
template <typename Target, typename Parser>
CLI::Option* AddFlag(CLI::App& command, const std::string& name, const std::string& value_name,
                     Target& target, Parser parse, const std::string& help) {
  const auto store = [name, &target, parse](const std::string& text) {
    target = static_cast<Target>(ValueOrThrow(name, parse(text)));
  };
  return command.add_option_function<std::string>(name, store, help)->type_name(value_name);
}

template <typename T>
void AddChoice(CLI::App& command, const std::string& name, T& target, const Choices<T>& choices,
               const std::string& help) {
  const auto parse = [choices](const std::string& text) { return ParseChoice(text, choices); };
  AddFlag(command, name, ChoiceNames(choices, "|"), target, parse, help);
}

auto IntegerFrom(int64_t lowest, int64_t highest) {
  return [=](const std::string& text) { return ParseInteger(text, lowest, highest); };
}

void AddDims(CLI::App& command, std::map<std::string, int64_t>& dims) {
  const auto store = [&dims](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) {
      const auto [name, size] = ValueOrThrow("--dim", ParseDim(text));
      if (!dims.emplace(name, size).second) {
        throw CLI::ValidationError("--dim", "'" + name + "' is given twice");
      }
    }
  };
  command
      .add_option_function<std::vector<std::string>>(
          "--dim", store, "Binds a dynamic dimension, such as the sequence length; repeatable")
      ->type_name("NAME=N")
      ->allow_extra_args(false);
}

void AddMesh(CLI::App& command, std::optional<VirtualMesh::LocalShape>& mesh) {
  AddFlag(command, "--mesh", "HxD", mesh, ParseMesh,
          "H hosts of D devices (default: one host with the usable cores)");
}

void AddHardwareFlags(CLI::App& command, HardwareFlags& flags) {
  command.option_defaults()->group("Hardware");
  AddMesh(command, flags.mesh);
  Choices<std::string> kinds;
  for (const char* kind : {"cpu", "v100-16gb", "a100-80gb", "h100-80gb"}) {
    kinds.emplace_back(kind, kind);
  }
  AddChoice(command, "--device", flags.device, kinds,
            "What to plan for; only plans for cpu run (default: cpu)");
  AddFlag(command, "--cluster", "FILE", flags.cluster, ParseText,
          "Hosts, devices and links, in place of --mesh and --device");
  AddFlag(command, "--network-gbps", "X", flags.network_gbps, ParseGigabits,
          "The network's rate for each host, each way");
  AddFlag(command, "--device-memory", "SIZE", flags.device_memory, ParseBytes,
          "What a plan may use of each device, such as 512MiB");
}

void AddLayoutFlags(CLI::App& command, Parallelism& layout) {
  command.option_defaults()->group("Layout (the compiler chooses what is left out or 'auto')");
  AddFlag(command, "--stages", "N", layout.stages, ParseCountOrAuto, "Pipeline stages in all");
  AddFlag(command, "--microbatches", "N", layout.microbatches, ParseCountOrAuto,
          "Parts of a batch that follow each other through the stages");
  AddChoice(command, "--schedule", layout.schedule,
            {{"gpipe", Schedule::kGPipe},
             {"1f1b", Schedule::k1F1B},
             {"interleaved", Schedule::kInterleaved},
             {"zb-h1", Schedule::kZeroBubbleH1},
             {"zb-v", Schedule::kZeroBubbleV},
             {"auto", std::nullopt}},
            "The order of forward and backward passes");
  const auto store_shardings = [&layout](const std::string& text) {
    const AxisShardings shardings = ValueOrThrow("--shard", ParseShardings(text));
    layout.sharding = shardings.rows;
    layout.column_sharding = shardings.columns;
  };
  command
      .add_option_function<std::string>(
          "--shard", store_shardings,
          "How a stage's devices share its work; ROWS,COLUMNS names one for each axis")
      ->type_name("data|zero1|zero3|tensor|auto");
  AddChoice(command, "--recompute", layout.recompute,
            {{"none", Recompute::kNone}, {"all", Recompute::kAll}, {"auto", std::nullopt}},
            "Which layers compute their activations again, instead of keeping them");
  AddFlag(command, "--meshes", "RxC,...", layout.meshes, ParseMeshShapes,
          "The logical meshes, which take the devices in order, such as 2x1,2x1,4x1");
}

void AddCompileFlags(CLI::App& command, CompileFlags& flags) {
  command.option_defaults()->group("Model");
  AddFlag(command, "MODEL", "", flags.model, ParseText,
          "An ONNX file, or gpt:layers=4,hidden=128,heads=4,seq=64,vocab=256")
      ->required();
  AddFlag(command, "--batch", "N", flags.batch, IntegerFrom(1, kMaxElements),
          absl::StrCat("Rows in a step (default: the model's; ", kDefaultGptBatch, " for gpt:)"));
  AddDims(command, flags.dims);
  AddChoice(
      command, "--loss", flags.loss,
      {{"cross-entropy", CrossEntropy{}}, {"next-token", NextToken{}}, {"mse", MeanSquaredError{}}},
      "Compares the first output with 'labels' (default: cross-entropy)");
  AddChoice(command, "--optimizer", flags.optimizer, {{"sgd", Sgd{}}, {"adamw", AdamW{}}},
            "PyTorch's formulas (default: adamw)");
  AddFlag(command, "--freeze", "REGEX", flags.freeze, ParseText,
          "Weights whose name contains a match do not train");
  AddChoice(command, "--precision", flags.precision,
            {{"fp32", Precision::kFloat32}, {"bf16", Precision::kBFloat16}},
            "Of activations and products; weights and sums stay float32 (default: fp32)");
  AddHardwareFlags(command, flags.hardware);
  AddLayoutFlags(command, flags.parallelism);
}

void AddTransport(CLI::App& command, TransportKind& transport) {
  using enum TransportKind;
  AddChoice(command, "--transport", transport,
            {{"auto", kAutomatic}, {"tcp", kTcp}, {"grpc", kGrpc}},
            "What carries tensors between workers");
}

void AddRunFlags(CLI::App& command, RunFlags& flags) {
  command.option_defaults()->group("Training");
  LaunchOptions& launch = flags.launch;
  AddFlag(command, "--data", "FILE", flags.data, ParseText,
          "Safetensors with each input and 'labels', or a .txt file")
      ->required();
  AddFlag(command, "--steps", "N", flags.steps, IntegerFrom(0, kMaxElements),
          "The step to stop after (default: one pass over the data)");
  AddFlag(command, "--lr", "X", launch.lr, ParseAmount, "The learning rate (default: 0.001)");
  AddFlag(command, "--weight-decay", "X", launch.weight_decay, ParseAmount,
          "Applies to every trained weight (default: 0)");
  AddFlag(command, "--clip-norm", "X", launch.clip_norm, ParseAmount,
          "Limits the global gradient norm (default: 0, for no limit)");
  AddFlag(command, "--seed", "N", launch.seed, IntegerFrom(0, std::numeric_limits<uint32_t>::max()),
          "Seeds the weights that are drawn at random (default: 0)");
  AddFlag(command, "--metrics", "FILE", flags.metrics, ParseText, "Gets a JSON line for each step");
  AddFlag(command, "--save", "FILE", flags.save, ParseText,
          "Gets the final weights, as safetensors");
  AddFlag(command, "--trace", "FILE", launch.trace_file, ParseText,
          "Gets a timeline of the devices, which Perfetto opens");
  AddFlag(command, "--timeout", "SECONDS", launch.timeout_seconds, ParseAmount,
          absl::StrCat("Fails a wait without progress (default: ", launch.timeout_seconds, ")"));
  AddTransport(command, launch.transport);
}

void AddBenchFlags(CLI::App& command, BenchFlags& flags) {
  const auto parse_op = [](const std::string& text) { return ParseChoice(text, BenchOps()); };
  AddFlag(command, "OP", "", flags.op, parse_op, ChoiceNames(BenchOps(), ", "))->required();
  AddFlag(command, "--mesh", "HxD", flags.mesh, ParseMesh,
          "H processes of D threads, each a rank (default: 1x2)");
  const auto store_sizes = [&flags](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) {
      flags.sizes.push_back(ValueOrThrow("--bytes", ParseBytes(text)));
    }
  };
  command
      .add_option_function<std::vector<std::string>>(
          "--bytes", store_sizes,
          "Of the tensor, or of one rank's part of it (default: 8 64KiB 1MiB)")
      ->type_name("SIZE");
  Choices<DType> types;
  for (const DType type : {DType::kFloat32, DType::kFloat64, DType::kBFloat16, DType::kFloat16,
                           DType::kInt32, DType::kInt64, DType::kUInt8}) {
    types.emplace_back(NameOf(type), type);
  }
  types.insert(types.end(), {{"bf16", DType::kBFloat16}, {"fp16", DType::kFloat16}});
  AddChoice(command, "--type", flags.dtype, types, "Of the elements (default: float32)");
  AddTransport(command, flags.transport);
  AddFlag(command, "--count", "N", flags.count, IntegerFrom(1, 100'000),
          "Operations in one timed call, each on its own tensor (default: 1)");
  command.add_flag("--coalesce", flags.coalesce, "Issues them as one batch, and not one by one");
  command.add_flag("--json", flags.json, "A JSON line for each size");
}

void AddProfileFlags(CLI::App& command, ProfileOptions& options) {
  AddFlag(command, "-o,--output", "FILE", options.output, ParseText, "The cluster file to write")
      ->required();
  AddMesh(command, options.mesh);
  AddFlag(command, "--cluster", "FILE", options.cluster, ParseText,
          "A cluster file whose hosts to measure, in place of --mesh")
      ->excludes("--mesh");
  AddTransport(command, options.transport);
}

void AddPlanArgument(CLI::App& command, std::string& plan) {
  AddFlag(command, "PLAN", "", plan, ParseText, "A file that `compile` wrote")->required();
}

using Action = std::function<absl::Status()>;

// Parsing sets `action` to the command that was named.
void AddCommands(CLI::App& app, Arguments& given, Action& action) {
  const auto add = [&](const char* name, const char* help, const Action& run) -> CLI::App& {
    return *app.add_subcommand(name, help)->callback([&action, run] { action = run; });
  };
  CLI::App& train = add("train", "Compiles a model and runs the plan",
                        [&given] { return TrainCommand(given.compile, given.run); });
  AddCompileFlags(train, given.compile);
  AddRunFlags(train, given.run);

  CLI::App& compile = add("compile", "Writes a plan; needs no device and no worker",
                          [&given] { return CompileCommand(given.compile, given.plan); });
  AddFlag(compile, "-o,--output", "PLAN", given.plan, ParseText, "The file to write")->required();
  AddCompileFlags(compile, given.compile);

  CLI::App& explain = add("explain", "Shows a plan's layout, memory, traffic and predicted time",
                          [&given] { return ExplainCommand(given.plan, given.explain); });
  AddPlanArgument(explain, given.plan);
  explain.add_flag("--json", given.explain.json, "As JSON");
  AddFlag(explain, "--html", "FILE", given.explain.html, ParseText,
          "Gets a page with the device map, the schedule and memory over time");

  CLI::App& run = add("run", "Starts a plan's workers and trains on them",
                      [&given] { return RunCommand(given.plan, given.run); });
  AddPlanArgument(run, given.plan);
  AddFlag(run, "--model", "FILE", given.run.launch.model_path, ParseText,
          "The model, if it is not where the plan says");
  AddRunFlags(run, given.run);

  AddProfileFlags(add("profile", "Measures this machine, and writes a cluster file to plan with",
                      [&given] { return ProfileCommand(given.profile); }),
                  given.profile);

  AddBenchFlags(add("bench", "Times a collective, and checks its results",
                    [&given] { return BenchCommand(given.bench); }),
                given.bench);

  CLI::App& worker = add("worker", "Serves one host's devices; `train` and `run` start their own",
                         [&given] { return WorkerCommand(given.listen); });
  AddFlag(worker, "--listen", "HOST:PORT", given.listen, ParseText,
          "Port 0 picks a free one. Calls must carry $PIPESHARD_TOKEN")
      ->required();
}

absl::Status ParseAndRun(int argc, char** argv) {
  CLI::App app("Trains a model across devices, with pipeline and shard parallelism.", "pipeshard");
  app.footer(kExamples);
  app.set_version_flag("--version", "pipeshard " PIPESHARD_VERSION);
  app.require_subcommand(0, 1);
  Arguments given;
  given.bench.words.assign(argv, argv + argc);
  Action action;
  AddCommands(app, given, action);
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    return PrintResult(app.help());
  } catch (const CLI::CallForVersion& version) {
    return PrintResult(absl::StrCat(version.what(), "\n"));
  } catch (const CLI::ParseError& error) {
    const std::vector<CLI::App*> named = app.get_subcommands();
    return InvalidArgument(error.what(), " (see `pipeshard ",
                           named.empty() ? "" : named[0]->get_name() + " ", "--help`)");
  }
  if (action) return action();
  PrintNote(app.help());
  return InvalidArgument("name a command");
}

}  // namespace
}  // namespace pipeshard::cli

int main(int argc, char** argv) {
  namespace cli = pipeshard::cli;
  cli::GuardStandardStreams();
  absl::Status status;
  try {
    status = cli::ParseAndRun(argc, argv);
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("out of memory");
  } catch (const std::exception& error) {  // The standard library's, as when no thread can start.
    status = absl::InternalError(error.what());
  }
  if (status.ok()) return 0;
  cli::PrintNote(absl::StrCat("error: ", status.message(), "\n"));
  cli::EndIfInterrupted();
  return absl::IsInvalidArgument(status) ? 2 : 1;
}
