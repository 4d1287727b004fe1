#include "pipeshard/compiler/import/onnx/file/reader.h"

#include <optional>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"

namespace pipeshard::onnx {
namespace {

constexpr int64_t kOldestOpset = 11;

enum WireType { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

struct Field {
  uint64_t number = 0;
  bool delimited = false;
  absl::string_view encoded;  // With its tag.
  absl::string_view payload;
};

std::optional<uint64_t> TakeVarint(absl::string_view& bytes) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(bytes.front());
    bytes.remove_prefix(1);
    value |= uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return value;
  }
  return std::nullopt;
}

// The number of bytes that still belong to a field, after this has taken its varint, if it has one.
std::optional<uint64_t> TakePayloadSize(uint64_t wire_type, absl::string_view& bytes) {
  if (wire_type == kFixed64) return 8;
  if (wire_type == kFixed32) return 4;
  if (wire_type == kDelimited) return TakeVarint(bytes);
  if (wire_type == kVarint && TakeVarint(bytes)) return 0;
  return std::nullopt;
}

// Protobuf's own parser would copy every weight, and stops at 2 GiB.
std::optional<std::vector<Field>> SplitFields(absl::string_view message) {
  std::vector<Field> fields;
  while (!message.empty()) {
    const absl::string_view start = message;
    const uint64_t tag = TakeVarint(message).value_or(0);
    const std::optional<uint64_t> size = TakePayloadSize(tag & 7, message);
    if (tag >> 3 == 0 || !size || *size > message.size()) return std::nullopt;
    const absl::string_view payload = message.substr(0, *size);
    message.remove_prefix(*size);
    fields.push_back({tag >> 3, (tag & 7) == kDelimited,
                      start.substr(0, start.size() - message.size()), payload});
  }
  return fields;
}

// Merges `encoded` into `message`, but hands each delimited field with `number` to `parse_child`.
template <typename ParseChild>
bool ParseAround(absl::string_view encoded, google::protobuf::Message& message, uint64_t number,
                 const ParseChild& parse_child) {
  const std::optional<std::vector<Field>> fields = SplitFields(encoded);
  if (!fields) return false;
  std::string rest;
  for (const Field& field : *fields) {
    if (field.number != number || !field.delimited) {
      absl::StrAppend(&rest, field.encoded);
    } else if (!parse_child(field.payload)) {
      return false;
    }
  }
  return message.MergeFromString(rest);
}

bool HoldsPlainElements(const Field& field) {
  return field.number == TensorProto::kRawDataFieldNumber ||
         field.number == TensorProto::kFloatDataFieldNumber ||
         field.number == TensorProto::kDoubleDataFieldNumber;
}

bool ParseInitializer(absl::string_view encoded, absl::string_view file, TensorProto& tensor) {
  const std::optional<std::vector<Field>> fields = SplitFields(encoded);
  if (!fields) return false;
  // A list of floats may come in pieces, and then has no one place in the file.
  const bool in_one_piece = std::ranges::count_if(*fields, HoldsPlainElements) == 1;
  std::string rest;
  for (const Field& field : *fields) {
    if (in_one_piece && field.delimited && HoldsPlainElements(field)) {
      tensor.set_inline_offset(field.payload.data() - file.data());
      tensor.set_inline_bytes(std::ssize(field.payload));
    } else if (field.number < TensorProto::kInlineOffsetFieldNumber) {
      absl::StrAppend(&rest, field.encoded);
    }
  }
  return tensor.MergeFromString(rest);
}

bool ParseModel(absl::string_view file, ModelProto& model) {
  const auto parse_initializer = [&](absl::string_view encoded) {
    return ParseInitializer(encoded, file, *model.mutable_graph()->add_initializer());
  };
  return ParseAround(file, model, ModelProto::kGraphFieldNumber, [&](absl::string_view encoded) {
    return ParseAround(encoded, *model.mutable_graph(), GraphProto::kInitializerFieldNumber,
                       parse_initializer);
  });
}

// Every ONNX writer starts with the IR version, which is a small number.
bool StartsLikeModel(absl::string_view bytes) {
  constexpr char kIrVersionTag = 8;
  return bytes[0] == kIrVersionTag && (bytes.size() == 1 || (bytes[1] > 0 && bytes[1] < 64));
}

absl::Status NotAModel(const std::string& path, absl::string_view bytes) {
  if (absl::StartsWith(bytes, "version https://git-lfs")) {
    return InvalidArgument(path, " is a Git LFS pointer, not an ONNX model; run git lfs pull");
  }
  return InvalidArgument(path, " is not an ONNX model; write one with torch.onnx.export");
}

absl::Status Truncated(const std::string& path) {
  return InvalidArgument(path, " is truncated or damaged; copy or export it again");
}

}  // namespace

bool IsStandardDomain(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

absl::string_view Lookup(const google::protobuf::RepeatedPtrField<StringPair>& pairs,
                         absl::string_view key) {
  for (const StringPair& pair : pairs) {
    if (pair.key() == key) return pair.value();
  }
  return {};
}

// The signature has lines such as "p_up_bias: PARAMETER target='up.bias'".
std::vector<SignatureEntry> SignatureEntries(const GraphProto& graph, absl::string_view kind) {
  constexpr char kSignatureKey[] = "pkg.torch.export.ExportedProgram.graph_signature";
  const std::string before = absl::StrCat(": ", kind, " target=");
  std::vector<SignatureEntry> entries;
  for (absl::string_view line :
       absl::StrSplit(Lookup(graph.metadata_props(), kSignatureKey), '\n')) {
    const std::vector<absl::string_view> parts = absl::StrSplit(line, '\'');
    if (parts.size() < 2 || !absl::EndsWith(parts[0], before)) continue;
    entries.push_back(
        {std::string(parts[0].substr(0, parts[0].size() - before.size())), std::string(parts[1])});
  }
  return entries;
}

absl::StatusOr<ModelFile> ReadModelFile(const std::string& path) {
  ASSIGN_OR_RETURN(const InputFile input, InputFile::Open(path));
  if (input.size() == 0) return InvalidArgument(path, " is empty, not an ONNX model");
  ModelFile file;
  ASSIGN_OR_RETURN(file.mapping, input.Map());
  file.bytes = absl::string_view(file.mapping.get(), input.size());
  if (!StartsLikeModel(file.bytes)) return NotAModel(path, file.bytes);
  if (!ParseModel(file.bytes, file.model) || !file.model.has_graph() ||
      file.model.opset_import().empty()) {
    return Truncated(path);
  }
  for (const OperatorSetIdProto& opset : file.model.opset_import()) {
    if (IsStandardDomain(opset.domain())) file.opset = opset.version();
  }
  if (file.opset != 0 && file.opset < kOldestOpset) {
    return InvalidArgument(path, " uses opset ", file.opset, "; export it with opset ",
                           kOldestOpset, " or later");
  }
  return file;
}

}  // namespace pipeshard::onnx
