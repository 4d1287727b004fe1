// The `pipeshard` program: its flags, its help and its exit status.
#include <CLI/CLI.hpp>
#include <cstdlib>
#include <new>

#include "pipeshard/base/file.h"
#include "pipeshard/cli/bench/command.h"
#include "pipeshard/cli/commands.h"
#include "pipeshard/cli/common/console.h"
#include "pipeshard/cli/common/interrupt.h"
#include "pipeshard/cli/common/outputs.h"
#include "pipeshard/cli/credential_flags.h"
#include "pipeshard/cli/flags.h"
#include "pipeshard/cli/profile/command.h"
#include "pipeshard/cli/train/resumed_flags.h"
#include "pipeshard/cli/usage.h"
#include "pipeshard/cli/worker_command.h"
#include "pipeshard/launcher/providers/worker_keeper.h"

namespace pipeshard::cli {
namespace {

struct Arguments {
  CompileFlags compile;
  RunFlags run;
  InferFlags infer;
  WorkerFlags workers;
  ExplainFlags explain;
  ProfileOptions profile;
  BenchFlags bench;
  std::string plan;
  std::string checkpoint;
  std::string weights;
  DaemonFlags daemon;
  StatusFlags status;
};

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
  AddMesh(command, options.hardware.mesh);
  AddChoice(command, "--device", options.hardware.device, {{"cpu", "cpu"}, {"cuda", "cuda"}},
            "What to measure (default: cpu)");
  AddFlag(command, "--cluster", "FILE", options.hardware.cluster, ParseText,
          "A cluster file whose hosts to measure, in place of --mesh and --device");
  AddTransport(command, options.transport);
}

void AddStatusFlags(CLI::App& command, StatusFlags& flags) {
  AddFlag(command, "--cluster", "FILE", flags.cluster, ParseText,
          "Asks the daemons at its addresses (default: shows this machine)");
  command.add_flag("--json", flags.json, "As JSON");
  AddCredentialFlags(command, flags.credentials);
}

void AddDaemonFlags(CLI::App& command, DaemonFlags& flags) {
  AddFlag(command, "--listen", "[HOST]:PORT", flags.listen, ParseText,
          "Port 0 picks a free one (default: 127.0.0.1:7117)");
  AddFlag(command, "--interface", "NAME", flags.interface, ParseText,
          "The network interface for tensors, whose address is the default HOST");
  command.add_option("--folder", flags.folders, "It may use files under this folder; repeatable")
      ->type_name("DIR")
      ->allow_extra_args(false);
  AddFlag(command, "--cpu-devices", "N", flags.cpu_devices,
          IntegerFrom(0, VirtualMesh::kMaxDevices),
          "The most that a job may have (default: any number)");
  AddFlag(command, "--drain-timeout", "SECONDS", flags.drain_seconds, ParseAmount,
          "After SIGTERM, how long its job has to save and leave (default: 60)");
  AddCredentialFlags(command, flags.credentials);
}

void AddPlanArgument(CLI::App& command, std::string& plan) {
  AddFlag(command, "PLAN", "", plan, ParseText, "A file that `compile` wrote")->required();
}

absl::Status Train(Arguments& given) {
  ASSIGN_OR_RETURN(given.run.launch.workers,
                   ChooseWorkers(given.workers, given.compile.model.hardware, /*has_plan=*/false));
  return TrainCommand(given.compile, given.run);
}

absl::Status Run(Arguments& given) {
  const HardwareFlags& hardware = given.compile.model.hardware;
  ASSIGN_OR_RETURN(given.run.launch.workers,
                   ChooseWorkers(given.workers, hardware, /*has_plan=*/true));
  return RunCommand(given.plan, given.run);
}

absl::Status Infer(Arguments& given) {
  ASSIGN_OR_RETURN(given.infer.launch.workers,
                   ChooseWorkers(given.workers, given.compile.model.hardware, /*has_plan=*/false));
  return InferCommand(given.compile.model, given.infer);
}

using Action = std::function<absl::Status()>;

// Parsing sets `action` to the command that was named.
void AddCommands(CLI::App& app, Arguments& given, Action& action) {
  const auto add = [&](const char* name, const char* help, const Action& run) -> CLI::App& {
    return *app.add_subcommand(name, help)->callback([&action, run] { action = run; });
  };
  CLI::App& train =
      add("train", "Compiles a model and runs the plan", [&given] { return Train(given); });
  AddCompileFlags(train, given.compile);
  AddRunFlags(train, given.run);
  AddWorkerFlags(train, given.workers, given.run.launch.credentials);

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

  CLI::App& run =
      add("run", "Starts a plan's workers and trains on them", [&given] { return Run(given); });
  AddPlanArgument(run, given.plan);
  AddFlag(run, "--model", "FILE", given.run.launch.model_path, ParseText,
          "The model, if it is not where the plan says");
  AddFlag(run, "--cluster", "FILE", given.compile.model.hardware.cluster, ParseText,
          "Gives the address of each of the plan's hosts");
  AddRunFlags(run, given.run);
  AddWorkerFlags(run, given.workers, given.run.launch.credentials);

  CLI::App& infer = add("infer", "Saves a model's outputs for every row of the data",
                        [&given] { return Infer(given); });
  AddModelFlags(infer, given.compile.model);
  AddInferFlags(infer, given.infer);
  AddWorkerFlags(infer, given.workers, given.infer.launch.credentials);

  // Only ssh and srun call it, so the help leaves it out.
  add(kKeeperCommand, "", [] { return KeepWorker(ResolvePath("/proc/self/exe")); }).group("");

  CLI::App& weights = add(
      "weights", "Turns a checkpoint into a weights file; needs no worker",
      [&given] { return WeightsCommand(given.checkpoint, given.weights, given.run.saved_type); });
  AddFlag(weights, "CHECKPOINT", "", given.checkpoint, ParseText,
          "A checkpoint, or a folder of them for its newest whole one")
      ->required();
  AddFlag(weights, "-o,--output", "FILE", given.weights, ParseText, "The safetensors file to write")
      ->required();
  AddSavedType(weights, given.run.saved_type);

  AddStatusFlags(add("status", "Shows this machine, or a cluster's hosts, devices and jobs",
                     [&given] { return StatusCommand(given.status); }),
                 given.status);

  AddProfileFlags(add("profile", "Measures this machine, and writes a cluster file to plan with",
                      [&given] { return ProfileCommand(given.profile); }),
                  given.profile);

  AddBenchFlags(add("bench", "Times a collective, and checks its results",
                    [&given] { return BenchCommand(given.bench); }),
                given.bench);

  AddDaemonFlags(add("worker", "Serves one host's devices to job after job",
                     [&given] { return WorkerCommand(given.daemon); }),
                 given.daemon);
}

// A shell leaves it on the last word of each line, where it would become part of a file's name.
absl::Status CheckNoCarriageReturn(const std::vector<std::string>& words) {
  for (const std::string& word : words) {
    if (!word.ends_with('\r')) continue;
    return InvalidArgument("'", word, "' ends in a carriage return; if it comes from a script, ",
                           "save that with LF line ends, not CRLF");
  }
  return absl::OkStatus();
}

void ListOtherInputs(const CLI::App& command, Arguments& given) {
  std::vector<NamedPath> files = CredentialFiles(command);
  files.push_back({"the cluster file", given.compile.model.hardware.cluster});
  given.run.other_inputs = given.infer.other_inputs = files;
}

absl::Status ParseAndRun(int argc, char** argv) {
  RETURN_IF_ERROR(CheckNoCarriageReturn({argv, argv + argc}));
  CLI::App app("Trains or runs a model across devices, with pipeline and shard parallelism.",
               "pipeshard");
  app.set_version_flag("--version", "pipeshard " PIPESHARD_VERSION);
  app.require_subcommand(0, 1);
  Arguments given;
  given.bench.words.assign(argv, argv + argc);
  Action action;
  AddCommands(app, given, action);
  AddExamples(app);
  try {
    app.parse(argc, argv);
    for (CLI::App* command : app.get_subcommands()) {
      ListOtherInputs(*command, given);
      CarryFlagsOver(*command, given.run);
    }
  } catch (const CLI::CallForHelp&) {
    return PrintResult(app.help());
  } catch (const CLI::CallForVersion& version) {
    return PrintResult(absl::StrCat(version.what(), "\n"));
  } catch (const CLI::ParseError& error) {
    return UsageError(app, error);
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
  // What gRPC would log, such as a failed handshake, also comes back as a status that we explain.
  setenv("GRPC_VERBOSITY", "NONE", /*replace=*/0);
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
