#include "pipeshard/base/safetensors.h"

#include "tests/support/scratch_folder.h"
#include "tests/support/status_matchers.h"
#include "tests/support/whole_safetensors.h"

namespace pipeshard {
namespace {

class Safetensors : public testing::Test {
 protected:
  absl::StatusOr<NamedTensors> ReadBytes(const std::string& bytes) const {
    return ReadSafetensors(folder_.Write("given.safetensors", bytes));
  }
  static std::string WithHeader(const std::string& header) {
    const uint64_t length = header.size();
    return std::string(reinterpret_cast<const char*>(&length), 8) + header + "12345678";
  }
  absl::StatusOr<NamedTensors> ReadEntry(const std::string& dtype, const std::string& shape,
                                         const std::string& offsets) const {
    return ReadBytes(WithHeader(absl::StrCat(R"({"x":{"dtype":")", dtype, R"(","shape":)", shape,
                                             R"(,"data_offsets":)", offsets, "}}")));
  }

  ScratchFolder folder_;
  const std::string path_ = folder_.Path("written.safetensors");
};

TEST_F(Safetensors, WhatIsWrittenIsReadAndAligned) {
  const NamedTensors tensors = {{"a", Tensor::Integers({3}, {1, 0, 1}).As(DType::kBool)},
                                {"b \"quoted\"", Tensor::Floats({}, {0.5})},
                                {"c", Tensor::Integers({1, 2}, {-1, INT64_MAX})},
                                {"empty", Tensor::Floats({0, 4}, {})}};
  ASSERT_OK(WriteSafetensors(path_, tensors));
  ASSERT_OK_AND_ASSIGN(const NamedTensors read, ReadSafetensors(path_));
  ASSERT_OK_AND_ASSIGN(const StoredTensors header, ReadSafetensorsHeader(*InputFile::Open(path_)));
  ASSERT_EQ(read.size(), tensors.size());
  for (const auto& [name, tensor] : tensors) {
    EXPECT_EQ(read.at(name).type(), tensor.type());
    EXPECT_EQ(AsText(read.at(name).bytes()), AsText(tensor.bytes()));
    EXPECT_EQ(header.at(name).offset % SizeOf(tensor.dtype()), 0);
  }
}

TEST_F(Safetensors, PiecesAreConvertedAndMayComeInAnyOrder) {
  ASSERT_OK_AND_ASSIGN(SafetensorsWriter writer,
                       SafetensorsWriter::Create(path_, {{"w", {DType::kFloat64, {3}}}}));
  ASSERT_OK(writer.Write("w", 1, Tensor::Floats({2}, {2, 3})));
  ASSERT_OK(writer.Write("w", 0, Tensor::Floats({1}, {1})));
  ASSERT_OK(writer.Commit());
  ASSERT_OK_AND_ASSIGN(const NamedTensors read, ReadSafetensors(path_));
  EXPECT_THAT(read.at("w").elements<double>(), testing::ElementsAre(1, 2, 3));
}

TEST_F(Safetensors, EveryTruncationIsRefused) {
  const std::string bytes = WithHeader(R"({"x":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}})");
  EXPECT_OK(ReadBytes(bytes));
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_TRUE(IsRefused(ReadBytes(bytes.substr(0, size)), "truncated")) << size;
  }
}

TEST_F(Safetensors, AMalformedHeaderIsRefused) {
  EXPECT_TRUE(IsRefused(ReadBytes("some text, and no tensors"), "not a safetensors file"));
  EXPECT_TRUE(IsRefused(ReadBytes(WithHeader("[1]")), "not a safetensors file"));
  EXPECT_TRUE(IsRefused(ReadBytes(WithHeader(R"({"x":3})")), "tensor 'x': its entry"));
  EXPECT_TRUE(IsRefused(ReadEntry("F32", "[-2]", "[0,8]"), "malformed"));
  EXPECT_TRUE(IsRefused(ReadEntry("F32", "[2.0]", "[0,8]"), "malformed"));
  EXPECT_TRUE(IsRefused(ReadEntry("F32", "[2]", "[8]"), "malformed"));
  EXPECT_TRUE(IsRefused(ReadEntry("F32", "[2]", "[8,0]"), "takes 8"));
  EXPECT_TRUE(IsRefused(ReadEntry("F32", "[2]", "[4,12]"), "truncated"));
  EXPECT_TRUE(IsRefused(ReadEntry("F32", "[4294967296,4294967296]", "[0,0]"), "tensor 'x'"));
  EXPECT_TRUE(IsRefused(ReadEntry("F8_E8M0", "[8]", "[0,8]"), "F8_E8M0 is not supported"));
}

}  // namespace
}  // namespace pipeshard
