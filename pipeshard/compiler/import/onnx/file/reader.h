// Reads an ONNX file's messages, and leaves the bytes of its weights where they are.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "pipeshard/proto/onnx.pb.h"

namespace pipeshard::onnx {

struct ModelFile {
  // An initializer that the file holds as plain bytes has inline_offset and inline_bytes instead.
  ModelProto model;
  int64_t opset = 0;  // Of the standard ops; 0 if the model declares only other domains.
  std::shared_ptr<const char> mapping;
  absl::string_view bytes;  // The whole file, in `mapping`.
};

absl::StatusOr<ModelFile> ReadModelFile(const std::string& path);

bool IsStandardDomain(const std::string& domain);

// The value under `key`, or an empty one.
absl::string_view Lookup(const google::protobuf::RepeatedPtrField<StringPair>& pairs,
                         absl::string_view key);

struct SignatureEntry {
  std::string name;    // Of its value.
  std::string target;  // In the model's state.
};
// Those of PyTorch's signature of the model that are of a kind such as "PARAMETER", in order.
std::vector<SignatureEntry> SignatureEntries(const GraphProto& graph, absl::string_view kind);

}  // namespace pipeshard::onnx
