#include "pipeshard/base/file.h"

#include <sys/stat.h>

#include <filesystem>
#include <fstream>

#include "pipeshard/base/file_fence.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

class Files : public testing::Test {
 protected:
  std::string Contents() const {
    const absl::StatusOr<InputFile> file = InputFile::Open(path_);
    return *file->Read(0, file->size());
  }
  int64_t FileCount() const {
    return std::distance(std::filesystem::directory_iterator(folder_.Path("")), {});
  }

  ScratchFolder folder_;
  const std::string path_ = folder_.Write("file", "old");
};

TEST_F(Files, NoLinkLeadsPastAFence) {
  namespace fs = std::filesystem;
  const std::string inside = ResolvePath(folder_.Path("inside"));
  fs::create_directories(inside + "/draft");
  const FileFence fence([&](const std::string& place) { return place.starts_with(inside); });
  ASSERT_OK_AND_ASSIGN(const auto file, AtomicFile::Create(inside + "/draft/file", 3));
  ASSERT_OK(file->Write(0, AsBytes("new")));

  fs::rename(inside + "/draft", inside + "/moved");
  fs::create_directory_symlink(folder_.Path(""), inside + "/draft");
  ASSERT_OK(file->Commit());
  EXPECT_OK(InputFile::Open(inside + "/moved/file"));
  EXPECT_TRUE(IsRefused(InputFile::Open(inside + "/draft/file"), "leads out"));
  EXPECT_TRUE(IsRefused(AtomicFile::Create(inside + "/draft/file", 3), "leads out"));
  fs::create_symlink(path_, inside + "/link");
  EXPECT_TRUE(IsRefused(InputFile::Open(inside + "/link"), "leads out"));
  EXPECT_TRUE(IsRefused(AtomicFile::Create(inside + "/link", 3), "leads out"));
  std::string contents;
  std::ifstream(path_) >> contents;
  EXPECT_EQ(contents, "old");
}

TEST_F(Files, AnAtomicFileAppearsOnCommit) {
  ASSERT_OK_AND_ASSIGN(const auto file, AtomicFile::Create(path_, 5));
  ASSERT_OK(file->Write(2, AsBytes("wer")));
  ASSERT_OK(file->Write(0, AsBytes("ne")));
  EXPECT_EQ(Contents(), "old");
  ASSERT_OK(file->Commit());
  EXPECT_EQ(Contents(), "newer");
  EXPECT_EQ(FileCount(), 1);
}

TEST_F(Files, AnAbandonedDraftLeavesNothing) {
  ASSERT_OK_AND_ASSIGN(auto file, AtomicFile::Create(path_, 3));
  ASSERT_OK(file->Write(0, AsBytes("new")));
  file.reset();
  EXPECT_EQ(Contents(), "old");
  EXPECT_EQ(FileCount(), 1);
}

TEST_F(Files, WritingFollowsALink) {
  std::filesystem::create_symlink(path_, folder_.Path("link"));
  ASSERT_OK(WriteFileAtomically(folder_.Path("link"), "new"));
  EXPECT_EQ(Contents(), "new");
}

TEST_F(Files, APlaceThatCannotBeWrittenIsRefusedAtOnce) {
  EXPECT_TRUE(IsRefused(AtomicFile::Create(folder_.Path("absent/file"), 1), "absent/file"));
  EXPECT_TRUE(IsRefused(AtomicFile::Create(folder_.Path(""), 1), "not a regular file"));
}

TEST_F(Files, APipeIsRefusedWithoutWaiting) {
  ASSERT_EQ(mkfifo(folder_.Path("pipe").c_str(), 0600), 0);
  EXPECT_TRUE(IsRefused(InputFile::Open(folder_.Path("pipe")), "is a pipe"));
}

TEST_F(Files, AFileThatShrinksIsNamed) {
  ASSERT_OK_AND_ASSIGN(const InputFile file, InputFile::Open(path_));
  std::filesystem::resize_file(path_, 1);
  EXPECT_THAT(std::string(file.Read(0, 3).status().message()),
              testing::HasSubstr(path_ + " was truncated"));
}

// Plans store it, so it must never change.
TEST(Fingerprint, IsXxh3) { EXPECT_EQ(Fingerprint(""), 0x2d06800538d394c2); }

}  // namespace
}  // namespace pipeshard
