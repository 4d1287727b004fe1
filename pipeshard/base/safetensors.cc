#include "pipeshard/base/safetensors.h"

#include <nlohmann/json.hpp>

#include "pipeshard/base/numeric.h"
#include "pipeshard/base/status.h"

namespace pipeshard {
namespace {

using nlohmann::json;

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;

bool IsListOfSizes(const json& entry, const char* key) {
  return entry.contains(key) && entry[key].is_array() &&
         std::all_of(entry[key].begin(), entry[key].end(), [](const json& item) {
           return item.is_number_unsigned() && item.get<uint64_t>() < (uint64_t{1} << 62);
         });
}

absl::StatusOr<StoredTensor> ParseEntry(const json& entry, int64_t data_start, int64_t file_size) {
  if (!entry.contains("dtype") || !entry["dtype"].is_string() || !IsListOfSizes(entry, "shape") ||
      !IsListOfSizes(entry, "data_offsets") || entry["data_offsets"].size() != 2) {
    return InvalidArgument("its entry in the header is malformed");
  }
  const auto code = entry["dtype"].get<std::string>();
  const std::optional<DType> dtype = DTypeFromCode(code);
  if (!dtype) return InvalidArgument("type ", code, " is not supported; save it as F32 or I64");
  const TensorType type = {*dtype, entry["shape"].get<Shape>()};
  RETURN_IF_ERROR(CheckShape(type.shape));
  const auto range = entry["data_offsets"].get<std::vector<int64_t>>();
  if (range[1] - range[0] != type.bytes()) {
    return InvalidArgument("it has ", range[1] - range[0], " bytes, but ", type.ToString(),
                           " takes ", type.bytes());
  }
  if (range[1] > file_size - data_start) {
    return InvalidArgument("the file is truncated: it has ", file_size, " bytes and needs ",
                           data_start + range[1]);
  }
  return StoredTensor{type, data_start + range[0]};
}

}  // namespace

absl::StatusOr<StoredTensors> ReadSafetensorsHeader(const InputFile& file) {
  const absl::Status not_safetensors =
      InvalidArgument(file.path(), " is not a safetensors file, or is truncated");
  if (file.size() < kLengthBytes) return not_safetensors;
  uint64_t length = 0;
  RETURN_IF_ERROR(file.Read(0, {reinterpret_cast<std::byte*>(&length), sizeof(length)}));
  if (length > kMaxHeaderBytes) return not_safetensors;
  const int64_t data_start = kLengthBytes + static_cast<int64_t>(length);
  if (data_start > file.size()) return not_safetensors;
  ASSIGN_OR_RETURN(const std::string text, file.Read(kLengthBytes, data_start - kLengthBytes));
  const json header = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) return not_safetensors;

  StoredTensors tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    ASSIGN_OR_RETURN(tensors[name], At(absl::StrCat(file.path(), ": tensor '", name, "'"),
                                       ParseEntry(entry, data_start, file.size())));
  }
  return tensors;
}

absl::StatusOr<SafetensorsWriter> SafetensorsWriter::Create(
    const std::string& path, const std::map<std::string, TensorType>& types) {
  SafetensorsWriter writer;
  // Hugging Face's loader asks for this key.
  json header = {{"__metadata__", {{"format", "pt"}}}};
  int64_t end = 0;
  for (int64_t element_size : {8, 4, 2, 1}) {  // Widest first, so that every tensor is aligned.
    for (const auto& [name, type] : types) {
      if (SizeOf(type.dtype) != element_size) continue;
      header[name] = {{"dtype", std::string(CodeOf(type.dtype))},
                      {"shape", type.shape},
                      {"data_offsets", {end, end + type.bytes()}}};
      writer.tensors_[name] = {type, end};
      end += type.bytes();
    }
  }
  std::string text = header.dump(-1, ' ', false, json::error_handler_t::replace);
  const int64_t length = RoundUp(std::ssize(text), kLengthBytes);
  text.resize(length, ' ');
  text.insert(0, reinterpret_cast<const char*>(&length), kLengthBytes);
  for (auto& [name, stored] : writer.tensors_) stored.offset += std::ssize(text);
  ASSIGN_OR_RETURN(writer.file_, AtomicFile::Create(path, std::ssize(text) + end));
  RETURN_IF_ERROR(writer.file_->Write(0, AsBytes(text)));
  return writer;
}

absl::Status SafetensorsWriter::Write(const std::string& name, int64_t first_element,
                                      const Tensor& piece) {
  const StoredTensor& stored = tensors_.at(name);
  return file_->Write(stored.offset + first_element * SizeOf(stored.type.dtype),
                      piece.As(stored.type.dtype).bytes());
}

}  // namespace pipeshard
