// The flags of the commands that compile or run a model.
#include "pipeshard/cli/flags.h"

#include <limits>

#include "pipeshard/cli/credential_flags.h"

namespace pipeshard::cli {
namespace {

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

void AddHardwareFlags(CLI::App& command, HardwareFlags& flags) {
  command.option_defaults()->group("Hardware");
  AddMesh(command, flags.mesh);
  Choices<std::string> kinds;
  for (const char* kind :
       {"cpu", "cuda", "v100-16gb", "a100-80gb", "h100-80gb", "h100-80gb-published"}) {
    kinds.emplace_back(kind, kind);
  }
  AddChoice(command, "--device", flags.device, kinds,
            "What to plan for; all but cpu run on this machine's GPUs (default: cpu)");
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
    layout.axes = shardings.axes;
    layout.sharding = shardings.rows;
    layout.column_sharding = shardings.columns;
  };
  command
      .add_option_function<std::string>(
          "--shard", store_shardings,
          "How a stage's devices share its work. KIND=N,... gives each axis its size, as in "
          "zero1=2,context=2,tensor=4")
      ->type_name("data|zero1|zero3|tensor|context|expert|auto");
  AddChoice(command, "--recompute", layout.recompute,
            {{"none", Recompute::kNone}, {"all", Recompute::kAll}, {"auto", std::nullopt}},
            "Which layers compute their activations again, instead of keeping them");
  AddFlag(command, "--meshes", "RxC,...", layout.meshes, ParseMeshShapes,
          "The logical meshes, which take the devices in order, such as 2x1,2x1,4x1");
}

void AddOptimizerFlags(CLI::App& command, CompileFlags& flags) {
  command.option_defaults()->group("Loss and optimizer");
  AddChoice(command, "--loss", flags.loss,
            {{"cross-entropy", CrossEntropy{}},
             {"next-token", NextToken{}},
             {"mse", MeanSquaredError{}},
             {"model", ModelLoss{}}},
            "Compares the first output with 'labels', or is that output (default: cross-entropy)");
  AddChoice(command, "--optimizer", flags.optimizer,
            {{"sgd", Sgd{}}, {"adamw", AdamW{}}, {"lamb", Lamb{}}, {"muon", Muon{}}},
            "Default: adamw");
  AddFlag(command, "--momentum", "X", flags.momentum, ParseFraction,
          "Of sgd (default: 0) and muon (0.95)");
  AddFlag(command, "--betas", "X,Y", flags.betas, ParseBetas,
          "Of adamw and lamb (default: 0.9,0.999)");
  AddFlag(command, "--eps", "X", flags.epsilon, ParseEpsilon, "Of adamw and lamb (default: 1e-8)");
  AddFlag(command, "--freeze", "REGEX", flags.freeze, ParseText,
          "Weights whose name contains a match do not train");
  AddFlag(command, "--train-only", "REGEX", flags.train_only, ParseText,
          "Only weights whose name contains a match train");
  AddFlag(command, "--no-decay", "REGEX", flags.no_decay, ParseText,
          "Weights whose name contains a match do not decay");
  command.add_flag("--deterministic", flags.deterministic,
                   "Gives the same bits in every run on GPUs too, at some cost in speed");
  command.add_flag("--expert-load", flags.expert_load,
                   "Counts each expert's tokens in every step, for --metrics");
}

CLI::Option* AddFiles(CLI::App& command, const std::string& name, std::vector<std::string>& paths,
                      const std::string& help) {
  const auto store = [name, &paths](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) paths.push_back(ValueOrThrow(name, ParseText(text)));
  };
  return command.add_option_function<std::vector<std::string>>(name, store, help)
      ->type_name("FILE");
}

void AddLaunchFlags(CLI::App& command, LaunchOptions& launch) {
  AddFlag(command, "--weights", "FILE", launch.weights_file, ParseText,
          "Saved weights, in place of the model's");
  AddFlag(command, "--seed", "N", launch.seed, IntegerFrom(0, std::numeric_limits<uint32_t>::max()),
          "Seeds all that is drawn at random (default: 0)");
  AddFlag(command, "--timeout", "SECONDS", launch.timeout_seconds, ParseAmount,
          absl::StrCat("Fails a wait without progress (default: ", launch.timeout_seconds, ")"));
  AddTransport(command, launch.transport);
}

void AddUpdateFlags(CLI::App& command, LaunchOptions& launch) {
  AddFlag(command, "--lr", "X", launch.lr, ParseAmount, "The learning rate (default: 0.001)");
  AddFlag(command, "--warmup", "N", launch.rate_schedule.warmup_steps, IntegerFrom(0, kMaxElements),
          "Steps in which the rate rises from 0 (default: 0)");
  using enum RateSchedule::Decay;
  AddChoice(command, "--lr-schedule", launch.rate_schedule.decay,
            {{"constant", kConstant}, {"linear", kLinear}, {"cosine", kCosine}},
            "How the rate then falls, to reach 0 after the last step (default: constant)");
  AddFlag(command, "--weight-decay", "X", launch.weight_decay, ParseAmount,
          "Applies to the trained weights, but for those of --no-decay (default: 0)");
  AddFlag(command, "--clip-norm", "X", launch.clip_norm, ParseAmount,
          "Limits the global gradient norm (default: 0, for no limit)");
}

void AddEvaluationFlags(CLI::App& command, RunFlags& flags) {
  command.option_defaults()->group("Evaluation");
  CLI::Option* data = AddFiles(command, "--eval-data", flags.eval_data,
                               "Held-out data, whose mean loss is taken after the last step");
  AddFlag(command, "--eval-every", "N", flags.eval_every, IntegerFrom(1, kMaxElements),
          "Also takes it after every N steps")
      ->needs(data);
  AddFlag(command, "--eval-batches", "N", flags.eval_batches, IntegerFrom(1, kMaxElements),
          "Uses only the first N batches (default: all)")
      ->needs(data);
}

void AddCheckpointFlags(CLI::App& command, RunFlags& flags) {
  command.option_defaults()->group("Checkpoints");
  CheckpointOptions& options = flags.launch.checkpoints;
  CLI::Option* folder = AddFlag(command, "--checkpoint", "DIR", options.folder, ParseText,
                                "Gets a checkpoint after the last step, and on Ctrl-C");
  AddFlag(command, "--checkpoint-every", "N", options.every_steps, IntegerFrom(1, kMaxElements),
          "Also saves one after every N steps")
      ->needs(folder);
  AddFlag(command, "--checkpoint-keep", "N", options.keep,
          IntegerFrom(1, std::numeric_limits<int>::max()),
          absl::StrCat("How many of the newest stay (default: ", options.keep, ")"))
      ->needs(folder);
  command
      .add_flag("--resume", options.resume,
                "Goes on from the newest one, if there is any, with its flags for those left out")
      ->needs(folder);
  AddFlag(command, "--max-restarts", "N", flags.launch.max_restarts,
          IntegerFrom(0, std::numeric_limits<int>::max()),
          "How often to go on from the newest one after a worker is lost (default: 0)");
}

// Each use passes one word on, as it is.
CLI::Option* AddWords(CLI::App& command, const std::string& name, std::vector<std::string>& words,
                      const std::string& help) {
  const auto is_given = [](const std::string& word) {
    return word.empty() ? "the value is empty" : "";
  };
  return command.add_option(name, words, help)
      ->check(is_given)
      ->type_name("WORD")
      ->allow_extra_args(false);
}

void AddSlurmFlags(CLI::App& command, CLI::Option* slurm, SlurmNodes& nodes) {
  AddFlag(command, "--partition", "NAME", nodes.partition, ParseText, "For Slurm")->needs(slurm);
  AddFlag(command, "--account", "NAME", nodes.account, ParseText, "For Slurm")->needs(slurm);
  AddFlag(command, "--time", "LIMIT", nodes.time, ParseText, "For Slurm, such as 2:00:00")
      ->needs(slurm);
  AddFlag(command, "--gpus-per-node", "[TYPE:]N", nodes.gpus, ParseText,
          "For Slurm (default: the plan's)")
      ->needs(slurm);
  AddWords(command, "--slurm-option", nodes.options,
           "For salloc, as in --slurm-option=--qos=high; repeatable")
      ->needs(slurm);
}

}  // namespace

void AddMesh(CLI::App& command, std::optional<VirtualMesh::LocalShape>& mesh) {
  AddFlag(command, "--mesh", "HxD", mesh, ParseMesh,
          "H hosts of D devices (default: one host with the usable cores or GPUs)");
}

void AddTransport(CLI::App& command, TransportKind& transport) {
  using enum TransportKind;
  AddChoice(command, "--transport", transport,
            {{"auto", kAutomatic}, {"tcp", kTcp}, {"grpc", kGrpc}},
            "What carries tensors between workers");
}

void AddSavedType(CLI::App& command, SavedType& type) {
  AddChoice(
      command, "--save-dtype", type,
      {{"float32", SavedType::kFloat32}, {"model", SavedType::kModel}},
      "Of the trained weights; a model's 16 bits round small updates away (default: float32)");
}

void AddModelFlags(CLI::App& command, ModelFlags& flags) {
  command.option_defaults()->group("Model");
  AddFlag(command, "MODEL", "", flags.path, ParseText,
          "An ONNX file, or a built-in model: gpt:layers=4,hidden=128,heads=4,seq=64,vocab=256, or "
          "llama: with these and kv_heads, ffn, mask=1, experts and top_k")
      ->required();
  AddFlag(command, "--batch", "N", flags.batch, IntegerFrom(1, kMaxElements),
          absl::StrCat("Rows in a step (default: the model's; ", kDefaultBuiltInBatch,
                       " for a built-in one)"));
  AddDims(command, flags.dims);
  using enum Precision;
  AddChoice(command, "--precision", flags.precision,
            {{"fp32", kFloat32}, {"bf16", kBFloat16}, {"fp8", kFloat8}},
            "Of activations and products; weights and sums stay float32; fp8 only trains (default: "
            "fp32)");
  AddHardwareFlags(command, flags.hardware);
  AddLayoutFlags(command, flags.parallelism);
}

void AddCompileFlags(CLI::App& command, CompileFlags& flags) {
  AddModelFlags(command, flags.model);
  AddOptimizerFlags(command, flags);
}

void AddRunFlags(CLI::App& command, RunFlags& flags) {
  command.option_defaults()->group("Training");
  AddFiles(command, "--data", flags.data,
           "Safetensors with each input and 'labels', .txt text, or .npy or .bin tokens")
      ->required();
  command.add_flag("--shuffle", flags.shuffle, "Takes the rows in a new order in each pass");
  AddFlag(command, "--steps", "N", flags.steps, IntegerFrom(0, kMaxElements),
          "The step to stop after (default: one pass over the data)");
  AddUpdateFlags(command, flags.launch);
  AddFlag(command, "--metrics", "FILE", flags.metrics, ParseText, "Gets a JSON line for each step");
  AddFlag(command, "--save", "FILE", flags.save, ParseText,
          "Gets the final weights, as safetensors");
  AddSavedType(command, flags.saved_type);
  AddFlag(command, "--autosave", "SECONDS", flags.launch.checkpoints.every_seconds, ParseAmount,
          "How often to save the progress without --checkpoint-every; 0 for never (default: 600)");
  CLI::Option* trace = AddFlag(command, "--trace", "FILE", flags.launch.trace_file, ParseText,
                               "Gets a timeline of the devices, which Perfetto opens");
  command
      .add_flag("--trace-kernels", flags.launch.traces_kernels,
                "Puts each kernel in it, and runs them one by one")
      ->needs(trace);
  AddLaunchFlags(command, flags.launch);
  AddEvaluationFlags(command, flags);
  AddCheckpointFlags(command, flags);
}

void AddInferFlags(CLI::App& command, InferFlags& flags) {
  command.option_defaults()->group("Inference");
  AddFiles(command, "--data", flags.data,
           "Safetensors with each input, .txt text, or .npy or .bin tokens")
      ->required();
  AddFlag(command, "--save", "FILE", flags.save, ParseText,
          "Gets the outputs of every row, as safetensors")
      ->required();
  AddLaunchFlags(command, flags.launch);
}

void AddWorkerFlags(CLI::App& command, WorkerFlags& flags, Credentials& credentials) {
  command.option_defaults()->group("Workers (default: the daemons of --cluster, or this machine)");
  CLI::Option* ssh =
      command.add_flag("--ssh", flags.uses_ssh, "Starts them through ssh at --cluster's addresses");
  AddWords(command, "--ssh-option", flags.ssh.options,
           "For ssh, as in --ssh-option=-oIdentityFile=key; repeatable")
      ->needs(ssh);
  AddFlag(command, "--remote-program", "PATH", flags.ssh.program, ParseText,
          "This program on those hosts (default: its path here)")
      ->needs(ssh);
  CLI::Option* slurm =
      command.add_flag("--slurm", flags.uses_slurm,
                       "Starts them on this allocation's nodes, or asks Slurm for some");
  AddSlurmFlags(command, slurm->excludes(ssh), flags.slurm);
  AddFlag(command, "--interface", "NAME", flags.interface, ParseText,
          "The network interface that workers use, with --ssh or --slurm");
  AddCredentialFlags(command, credentials);
  command.get_option("--token-file")->each([&flags](const std::string& /*path*/) {
    flags.has_token_file = true;
  });
}

}  // namespace pipeshard::cli
