#include "pipeshard/runtime/transport/chunk_codec.h"

#include <algorithm>
#include <array>
#include <limits>

#include "pipeshard/proto/worker.pb.h"

namespace pipeshard {
namespace {

// A tag is a field's number and its wire type: 0 for a varint, 2 for bytes.
constexpr uint32_t kMessageBytesTag = proto::Chunk::kMessageBytesFieldNumber << 3;
constexpr uint32_t kLaterMessageBytesTag = proto::Chunk::kLaterMessageBytesFieldNumber << 3;
constexpr uint32_t kDataTag = proto::Chunk::kDataFieldNumber << 3 | 2;
constexpr int kMaxVarintBytes = 10;

absl::Status MalformedChunk() { return absl::DataLossError("the peer sent a malformed chunk"); }

}  // namespace

ChunkWriter::ChunkWriter(BatchCursor& batch, size_t limit) {
  while (!batch.empty() && data_bytes_ + kCutBytes <= limit) {
    AppendVarint(parts_.empty() ? kMessageBytesTag : kLaterMessageBytesTag);
    AppendVarint(batch.messages.front().size());
    data_bytes_ +=
        parts_.emplace_back(batch.Take((limit - data_bytes_) / kCutBytes * kCutBytes).bytes).size();
  }
  AppendVarint(kDataTag);
  AppendVarint(data_bytes_);
}

void ChunkWriter::CopyTo(uint8_t* target) const {
  target = std::copy(header_.begin(), header_.end(), target);
  auto* next = reinterpret_cast<std::byte*>(target);
  for (const absl::Span<std::byte>& part : parts_) next = std::copy(part.begin(), part.end(), next);
}

void ChunkWriter::AppendVarint(uint64_t value) {
  std::array<uint8_t, kMaxVarintBytes> bytes = {};
  header_.insert(
      header_.end(), bytes.data(),
      google::protobuf::io::CodedOutputStream::WriteVarint64ToArray(value, bytes.data()));
}

absl::Status ChunkReader::ReadHeader() {
  for (uint32_t tag = input_.ReadTag(); tag != 0; tag = input_.ReadTag()) {
    uint64_t value = 0;
    if (!input_.ReadVarint64(&value)) return MalformedChunk();
    if (tag == kMessageBytesTag) {
      message_bytes_.front() = value;
    } else if (tag == kLaterMessageBytesTag) {
      message_bytes_.push_back(value);
    } else if (tag == kDataTag && value <= std::numeric_limits<int>::max()) {
      data_bytes_ = value;
      return absl::OkStatus();
    } else {
      break;
    }
  }
  return MalformedChunk();
}

bool ChunkReader::Read(const Destination& part) {
  const int size = static_cast<int>(part.bytes.size());
  if (part.accumulation.own == nullptr) return size == 0 || input_.ReadRaw(part.bytes.data(), size);
  // gRPC cuts its buffers anywhere, also inside an element.
  thread_local std::vector<std::byte> staging;
  if (staging.size() < part.bytes.size()) staging.resize(size);
  if (size > 0 && !input_.ReadRaw(staging.data(), size)) return false;
  part.Fill(staging.data());
  return true;
}

absl::Status ChunkReader::CopyTo(BatchCursor& batch) {
  for (; !empty() && !batch.empty(); ++next_) {
    const size_t expected = batch.messages.front().size();
    if (message_bytes_[next_] != expected) return SizeMismatch(message_bytes_[next_], expected);
    BatchCursor rest = batch;
    const Destination part = rest.Take(data_bytes_);
    if (!Read(part)) return MalformedChunk();
    data_bytes_ -= part.bytes.size();
    batch = rest;
  }
  return empty() && data_bytes_ > 0 ? MalformedChunk() : absl::OkStatus();
}

}  // namespace pipeshard
