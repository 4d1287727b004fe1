// Declares flags to the parser. What a flag stores to must outlive the parsing.
#pragma once

#include <CLI/CLI.hpp>
#include <optional>
#include <string>

#include "pipeshard/cli/commands.h"
#include "pipeshard/cli/common/flag_values.h"
#include "pipeshard/cli/common/worker_choice.h"

namespace pipeshard::cli {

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

inline auto IntegerFrom(int64_t lowest, int64_t highest) {
  return [=](const std::string& text) { return ParseInteger(text, lowest, highest); };
}

void AddMesh(CLI::App& command, std::optional<VirtualMesh::LocalShape>& mesh);
void AddTransport(CLI::App& command, TransportKind& transport);
void AddSavedType(CLI::App& command, SavedType& type);

void AddModelFlags(CLI::App& command, ModelFlags& flags);
void AddCompileFlags(CLI::App& command, CompileFlags& flags);  // With the model's.
void AddRunFlags(CLI::App& command, RunFlags& flags);
void AddInferFlags(CLI::App& command, InferFlags& flags);
void AddWorkerFlags(CLI::App& command, WorkerFlags& flags, Credentials& credentials);

}  // namespace pipeshard::cli
