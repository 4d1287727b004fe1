// Turns batches of messages into the wire form of proto::Chunk and back. The generated code would
// copy each byte once more in each direction.
#pragma once

#include <google/protobuf/io/coded_stream.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "pipeshard/runtime/transport/transport.h"

namespace pipeshard {

// The next chunk of a batch that is not empty: at most `limit` bytes, of one message or of several.
// The limit is at least kCutBytes.
class ChunkWriter {
 public:
  ChunkWriter(BatchCursor& batch, size_t limit);

  size_t size() const { return header_.size() + data_bytes_; }
  void CopyTo(uint8_t* target) const;

 private:
  void AppendVarint(uint64_t value);

  std::vector<uint8_t> header_;
  std::vector<absl::Span<std::byte>> parts_;
  size_t data_bytes_ = 0;
};

// Hands out one chunk, which may belong to several batches.
class ChunkReader {
 public:
  explicit ChunkReader(google::protobuf::io::ZeroCopyInputStream& chunk) : input_(&chunk) {}

  absl::Status ReadHeader();
  // Copies until the chunk or the batch runs out.
  absl::Status CopyTo(BatchCursor& batch);
  bool empty() const { return next_ == message_bytes_.size(); }

 private:
  bool Read(const Destination& part);

  google::protobuf::io::CodedInputStream input_;
  std::vector<uint64_t> message_bytes_ = {0};
  size_t next_ = 0;
  uint64_t data_bytes_ = 0;
};

}  // namespace pipeshard
