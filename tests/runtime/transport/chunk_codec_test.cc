#include "pipeshard/runtime/transport/chunk_codec.h"

#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include "pipeshard/base/file.h"
#include "pipeshard/proto/worker.pb.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

std::string NextChunk(BatchCursor& batch, size_t limit) {
  const ChunkWriter writer(batch, limit);
  std::string wire(writer.size(), '\0');
  writer.CopyTo(reinterpret_cast<uint8_t*>(wire.data()));
  return wire;
}

absl::Status Receive(const std::string& wire, std::string& target) {
  google::protobuf::io::ArrayInputStream input(wire.data(), static_cast<int>(wire.size()));
  ChunkReader reader(input);
  RETURN_IF_ERROR(reader.ReadHeader());
  const absl::Span<std::byte> message = AsWritableBytes(target);
  BatchCursor batch = {Batch(&message, 1)};
  return reader.CopyTo(batch);
}

TEST(ChunkCodecTest, WritesWhatTheGeneratedCodeReads) {
  std::string first = "abc";
  std::string second = "defghijklm";
  const std::vector messages = {AsWritableBytes(first), AsWritableBytes(second)};
  BatchCursor batch = {messages};
  proto::Chunk chunk;
  ASSERT_TRUE(chunk.ParseFromString(NextChunk(batch, 12)));
  EXPECT_EQ(chunk.message_bytes(), 3);
  EXPECT_EQ(chunk.data(), "abcdefghijk");
  EXPECT_THAT(chunk.later_message_bytes(), testing::ElementsAre(10));
  ASSERT_TRUE(chunk.ParseFromString(NextChunk(batch, 12)));
  EXPECT_EQ(chunk.message_bytes(), 10);
  EXPECT_EQ(chunk.data(), "lm");
  EXPECT_THAT(chunk.later_message_bytes(), testing::IsEmpty());
  EXPECT_TRUE(batch.empty());
}

TEST(ChunkCodecTest, RefusesTruncatedAndOverlongChunks) {
  proto::Chunk chunk;
  chunk.set_message_bytes(4);
  chunk.set_data("abcd");
  const std::string wire = chunk.SerializeAsString();
  std::string target = "....";
  ASSERT_OK(Receive(wire, target));
  EXPECT_EQ(target, "abcd");
  for (size_t size = 0; size < wire.size(); ++size) {
    EXPECT_TRUE(absl::IsDataLoss(Receive(wire.substr(0, size), target))) << size;
  }
  chunk.set_data("abcde");
  EXPECT_TRUE(absl::IsDataLoss(Receive(chunk.SerializeAsString(), target)));
}

}  // namespace
}  // namespace pipeshard
