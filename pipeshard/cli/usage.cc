#include "pipeshard/cli/usage.h"

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "pipeshard/base/status.h"
#include "pipeshard/cli/suggestion.h"

namespace pipeshard::cli {
namespace {

// Later releases of CLI11 wrap a footer, which would break its commands in two.
class VerbatimFooter : public CLI::Formatter {
 public:
  std::string make_footer(const CLI::App* /*app*/) const override { return ""; }
  std::string make_help(const CLI::App* app, std::string name,
                        CLI::AppFormatMode mode) const override {
    const std::string help = Formatter::make_help(app, std::move(name), mode);
    return absl::StrCat(absl::StripTrailingAsciiWhitespace(help), "\n\n", app->get_footer(), "\n");
  }
};

struct CommandExamples {
  const char* command;
  std::vector<const char*> arguments;  // The first also stands in the program's own help.
};

std::vector<CommandExamples> AllExamples() {
  return {
      {"train",
       {"gpt:layers=4,hidden=128 --data book.txt --mesh 2x1 --steps 300",
        "model.onnx --data data.safetensors --batch 32 --loss mse --save out.safetensors",
        "gpt --data book.txt --steps 9000 --checkpoint saved --checkpoint-every 500 --resume",
        "gpt --data book.txt --device cuda --precision bf16",
        "gpt --data book.txt --mesh 4x8 --slurm --checkpoint saved --max-restarts 3"}},
      {"compile",
       {"model.onnx --batch 32 --loss mse --mesh 2x2 --stages 2 -o model.plan",
        "gpt:layers=24,hidden=2048 --mesh 2x8 --device a100-80gb --batch 64 -o gpt.plan"}},
      {"explain", {"model.plan", "model.plan --html plan.html"}},
      {"run",
       {"model.plan --data data.safetensors --steps 100 --lr 3e-4",
        "model.plan --data data.safetensors --cluster lab.cluster --token-file token"}},
      {"infer",
       {"model.onnx --data data.safetensors --batch 32 --save outputs.safetensors",
        "gpt --weights weights.safetensors --data held-out.npy --save logits.safetensors"}},
      {"weights", {"saved -o weights.safetensors"}},
      {"status", {"--cluster lab.cluster --token-file token", "--json"}},
      {"profile", {"--mesh 2x1 -o machine.cluster"}},
      {"bench", {"all-reduce --mesh 2x1 --bytes 8 64KiB 1MiB"}},
      {"worker",
       {"--interface eth0 --token-file token --folder /shared/runs", "--listen 127.0.0.1:7117"}}};
}

std::vector<std::string> FlagsOf(const CLI::App& command) {
  std::vector<std::string> flags;
  for (const CLI::Option* option : command.get_options()) {
    for (const std::string& name : option->get_lnames()) flags.push_back("--" + name);
  }
  return flags;
}

std::vector<std::string> CommandsOf(const CLI::App& app) {
  std::vector<std::string> names;
  const auto is_listed = [](const CLI::App* command) { return !command->get_group().empty(); };
  for (const CLI::App* command : app.get_subcommands(is_listed)) {
    names.push_back(command->get_name());
  }
  return names;
}

// A mistyped flag also leaves its value over, and may leave a required flag missing.
std::optional<std::string> DescribeMistypedWord(const CLI::App& command) {
  for (const std::string& word : command.remaining()) {
    const std::string typed = word.substr(0, word.find('='));
    const bool is_flag = command.get_parent() != nullptr || typed.starts_with('-');
    const std::optional<std::string> meant =
        NearestName(typed, is_flag ? FlagsOf(command) : CommandsOf(command));
    if (meant && *meant != typed) {
      return absl::StrCat("there is no ", is_flag ? "flag " : "command ", typed, "; did you mean ",
                          *meant, "?");
    }
    if (typed.starts_with('-')) break;  // What follows may be its value.
  }
  return std::nullopt;
}

}  // namespace

void AddExamples(CLI::App& app) {
  std::string overview = "Examples:\n";
  for (const auto& [command, arguments] : AllExamples()) {
    const std::string start = absl::StrCat("  pipeshard ", command, " ");
    absl::StrAppend(&overview, start, arguments.front(), "\n");
    app.get_subcommand(command)
        ->formatter(std::make_shared<VerbatimFooter>())
        ->footer(absl::StrCat("Examples:\n", start, absl::StrJoin(arguments, "\n" + start)));
  }
  app.formatter(std::make_shared<VerbatimFooter>());
  app.footer(overview +
             "\nThe exit status is 0 on success, 2 for bad usage or input, and 1 for a failure "
             "while running.");
}

absl::Status UsageError(const CLI::App& app, const CLI::ParseError& error) {
  const std::vector<CLI::App*> named = app.get_subcommands();
  const CLI::App& command = named.empty() ? app : *named.front();
  return InvalidArgument(DescribeMistypedWord(command).value_or(error.what()), " (see `pipeshard ",
                         named.empty() ? "" : command.get_name() + " ", "--help`)");
}

}  // namespace pipeshard::cli
