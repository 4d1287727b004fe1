// Objects of different lengths travel as bytes, after their sizes.
#include <google/protobuf/message_lite.h>

#include <array>
#include <numeric>

#include "pipeshard/base/status.h"
#include "pipeshard/runtime/collectives.h"

namespace pipeshard::collectives {
namespace {

using google::protobuf::MessageLite;

Output BytesOf(std::string& text) { return {DType::kUInt8, text.data(), std::ssize(text)}; }

absl::StatusOr<std::string> Serialize(const MessageLite& message) {
  std::string bytes;
  if (message.SerializePartialToString(&bytes)) return bytes;
  return InvalidArgument("a ", message.GetTypeName(), " of 2 GiB or more cannot be sent");
}

absl::Status Parse(const std::string& bytes, int sender, MessageLite& message) {
  if (message.ParsePartialFromString(bytes)) return absl::OkStatus();
  return InvalidArgument("what rank ", sender, " sent is not a ", message.GetTypeName());
}

}  // namespace

absl::StatusOr<std::vector<std::string>> Communicator::AllGatherBytes(absl::string_view bytes) {
  const std::array<int64_t, 1> own_size = {std::ssize(bytes)};
  std::vector<int64_t> sizes(size());
  RETURN_IF_ERROR(AllGather(own_size, sizes).Synchronize());
  std::string joined(std::reduce(sizes.begin(), sizes.end()), '\0');
  RETURN_IF_ERROR(
      AllGather({DType::kUInt8, bytes.data(), own_size[0]}, BytesOf(joined), sizes).Synchronize());
  std::vector<std::string> objects;
  int64_t offset = 0;
  for (const int64_t length : sizes) {
    objects.push_back(joined.substr(offset, length));
    offset += length;
  }
  return objects;
}

absl::Status Communicator::BroadcastBytes(std::string& bytes, int root) {
  std::array<int64_t, 1> length = {std::ssize(bytes)};
  RETURN_IF_ERROR(Broadcast(length, length, root).Synchronize());
  bytes.resize(length[0]);
  return Broadcast({DType::kUInt8, bytes.data(), length[0]}, BytesOf(bytes), root).Synchronize();
}

absl::Status Communicator::AllGatherInto(const MessageLite& message,
                                         absl::FunctionRef<MessageLite&(int)> target) {
  ASSIGN_OR_RETURN(const std::string bytes, Serialize(message));
  ASSIGN_OR_RETURN(const std::vector<std::string> all, AllGatherBytes(bytes));
  for (int from = 0; from < size(); ++from) RETURN_IF_ERROR(Parse(all[from], from, target(from)));
  return absl::OkStatus();
}

absl::Status Communicator::BroadcastMessage(MessageLite& message, int root) {
  ASSIGN_OR_RETURN(std::string bytes, rank() == root ? Serialize(message) : std::string());
  RETURN_IF_ERROR(BroadcastBytes(bytes, root));
  return rank() == root ? absl::OkStatus() : Parse(bytes, root, message);
}

}  // namespace pipeshard::collectives
