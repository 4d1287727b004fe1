#include "pipeshard/launcher/tensors/model_folder.h"

#include <array>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "pipeshard/base/file.h"
#include "pipeshard/base/file_call.h"
#include "pipeshard/base/status.h"

namespace pipeshard {
namespace {

constexpr const char* kConfigFile = "config.json";
constexpr std::array kCompanionFiles = {kConfigFile,
                                        "generation_config.json",
                                        "tokenizer.json",
                                        "tokenizer_config.json",
                                        "tokenizer.model",
                                        "spiece.model",
                                        "sentencepiece.bpe.model",
                                        "special_tokens_map.json",
                                        "added_tokens.json",
                                        "vocab.json",
                                        "vocab.txt",
                                        "merges.txt",
                                        "chat_template.jinja",
                                        "preprocessor_config.json"};

bool IsFile(const std::string& path) {
  const FileCall call("looking for", path);
  std::error_code error;
  return std::filesystem::is_regular_file(path, error);
}

absl::StatusOr<std::string> ReadWhole(const std::string& path) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  return file.Read(0, file.size());
}

// Null unless the folder has one of transformers' configurations.
absl::StatusOr<nlohmann::ordered_json> ReadConfig(const std::filesystem::path& folder) {
  if (!IsFile(folder / kConfigFile)) return nlohmann::ordered_json();
  ASSIGN_OR_RETURN(const std::string text, ReadWhole(folder / kConfigFile));
  auto config = nlohmann::ordered_json::parse(text, nullptr, /*allow_exceptions=*/false);
  return config.contains("model_type") ? config : nlohmann::ordered_json();
}

// Also in the configurations of a model's parts. Returns whether anything has changed.
bool WidenTypes(nlohmann::ordered_json& config) {
  bool has_changed = false;
  for (const auto& entry : config.items()) {
    auto& value = entry.value();
    if (value.is_object()) {
      has_changed |= WidenTypes(value);
    } else if ((entry.key() == "dtype" || entry.key() == "torch_dtype") &&
               (value == "bfloat16" || value == "float16")) {
      value = "float32";
      has_changed = true;
    }
  }
  return has_changed;
}

absl::Status CopyCompanions(const std::filesystem::path& from, const std::filesystem::path& to) {
  ASSIGN_OR_RETURN(const nlohmann::ordered_json config, ReadConfig(from));
  if (config.is_null()) return absl::OkStatus();
  for (const char* name : kCompanionFiles) {
    if (!IsFile(from / name) || IsFile(to / name)) continue;
    ASSIGN_OR_RETURN(const std::string contents, ReadWhole(from / name));
    RETURN_IF_ERROR(WriteFileAtomically(to / name, contents));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status PrepareModelFolder(const std::string& weights_path, const std::string& model_path,
                                SavedType type) {
  const std::filesystem::path weights = std::filesystem::absolute(weights_path);
  if (weights.filename() != "model.safetensors") return absl::OkStatus();
  const std::filesystem::path folder = weights.parent_path();
  if (!model_path.empty()) {
    RETURN_IF_ERROR(CopyCompanions(std::filesystem::absolute(model_path).parent_path(), folder));
  }
  ASSIGN_OR_RETURN(nlohmann::ordered_json config, ReadConfig(folder));
  if (type == SavedType::kModel || !WidenTypes(config)) return absl::OkStatus();
  // It may be a link to the original's, which must stay as it is.
  std::error_code ignored;
  if (std::filesystem::is_symlink(folder / kConfigFile, ignored))
    std::filesystem::remove(folder / kConfigFile, ignored);
  return WriteFileAtomically(folder / kConfigFile, config.dump(2) + "\n");
}

}  // namespace pipeshard
