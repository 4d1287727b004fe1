#include <filesystem>
#include <fstream>

#include "pipeshard/runtime/cuda/kernels/elementwise/cache.h"
#include "pipeshard/runtime/cuda/kernels/elementwise/program.h"
#include "tests/runtime/cuda/against_cpu.h"
#include "tests/support/scratch_folder.h"

namespace pipeshard::cuda {
namespace {

class ProgramTest : public AgainstCpu {
 protected:
  // The input times a constant, plus the index.
  proto::Kernel Scaling(const Shape& shape, const Shape& strides, int64_t shift = 0,
                        double factor = 2) {
    proto::Kernel kernel;
    *kernel.add_inputs() = NewView(shape, strides, shift);
    *kernel.add_outputs() = NewView(shape, DenseStrides(shape), 0);
    const auto add = [&](proto::Function function, const std::vector<int>& operands) {
      proto::Elementwise::Step& step = *kernel.mutable_elementwise()->add_steps();
      step.set_function(function);
      step.set_type(function == proto::FN_INDEX ? proto::INT64 : proto::FLOAT32);
      step.set_constant(factor);
      step.mutable_operands()->Assign(operands.begin(), operands.end());
    };
    add(proto::FN_CONSTANT, {});
    add(proto::FN_MUL, {0, 1});
    add(proto::FN_INDEX, {});
    add(proto::FN_CAST, {3});
    add(proto::FN_ADD, {2, 4});
    kernel.mutable_elementwise()->add_results(5);
    return kernel;
  }

  static Walk WalkOf(const proto::Kernel& kernel) { return Walk::Of(kernel, kNarrowPositions); }
};

TEST_F(ProgramTest, FindsItsElementsWithEitherWidthOfIndex) {
  for (int round = 0; round < 60; ++round) {
    const Shape shape = {Pick(2, 5), Pick(2, 70), round % 2 == 0 ? 4 * Pick(1, 40) : Pick(2, 33)};
    const int64_t row = shape[2] + 2 * Pick(0, 2);
    const proto::Kernel kernel = Scaling(shape, {row * shape[1] + 4, row, 1}, 2 * Pick(0, 2));
    const int64_t narrow_positions = round % 3 == 0 ? 0 : kNarrowPositions;
    ExpectSame(kernel, PrepareProgram(kernel, WriteProgram(kernel, narrow_positions), context_));
  }
}

TEST_F(ProgramTest, RunsAsPtxOnAGpuThatNvrtcDoesNotKnow) {
  const proto::Kernel kernel = Scaling({5}, {1});
  ExpectSame(kernel, PrepareProgram(kernel, WriteProgram(kernel), KernelContext(99, 1)));
}

TEST_F(ProgramTest, SharesItsSourceAcrossSizesAndConstants) {
  EXPECT_EQ(WriteProgram(Scaling({3, 8}, {8, 1})).parameters_and_body,
            WriteProgram(Scaling({2, 5, 12}, {60, 12, 1}, 4, 7)).parameters_and_body);
}

TEST_F(ProgramTest, TakesWideAccessesOnlyWhereTheyAreAligned) {
  EXPECT_EQ(WalkOf(Scaling({3, 8}, {12, 1})).is_wide, (std::vector{true, true}));
  EXPECT_EQ(WalkOf(Scaling({3, 8}, {10, 1})).is_wide, (std::vector{false, true}));
  EXPECT_EQ(WalkOf(Scaling({3, 8}, {8, 1}, 1)).is_wide, (std::vector{false, true}));
  EXPECT_EQ(WalkOf(Scaling({2, 6}, {6, 1})).lanes, 4);
  EXPECT_EQ(WalkOf(Scaling({2, 6}, {8, 1})).lanes, 1);
}

TEST_F(ProgramTest, CountsIn64BitsFromWhere32WouldOverflow) {
  proto::Kernel kernel = Scaling({2}, {1});
  kernel.mutable_inputs(0)->set_strides(0, kNarrowPositions - 1);
  EXPECT_TRUE(WalkOf(kernel).is_narrow);
  kernel.mutable_inputs(0)->set_strides(0, kNarrowPositions);
  EXPECT_FALSE(WalkOf(kernel).is_narrow);
}

class DiskCacheTest : public ::testing::Test {
 protected:
  // How often the code had to be made.
  int Fetch(const std::string& folder, const std::string& key) {
    const std::string code = std::string("\n\0code of ", 10) + key;
    int made = 0;
    const auto make = [&]() -> absl::StatusOr<std::string> {
      ++made;
      return code;
    };
    EXPECT_EQ(CachedOnDisk(folder, key, make).value_or(""), code);
    return made;
  }

  const ScratchFolder scratch_;
  const std::string folder_ = scratch_.Path("new/cache");
};

TEST_F(DiskCacheTest, MakesEachProgramOnce) {
  EXPECT_EQ(Fetch(folder_, "a"), 1);
  EXPECT_EQ(Fetch(folder_, "b"), 1);
  EXPECT_EQ(Fetch(folder_, "a"), 0);
}

TEST_F(DiskCacheTest, ReplacesADamagedFile) {
  Fetch(folder_, "a");
  const std::filesystem::path file = *std::filesystem::directory_iterator(folder_);
  const auto size = static_cast<int64_t>(std::filesystem::file_size(file));
  for (const int64_t at : {int64_t{0}, size / 2, size - 1}) {
    std::fstream(file).seekp(at).put('!');
    EXPECT_EQ(Fetch(folder_, "a"), 1);
    std::filesystem::resize_file(file, at);
    EXPECT_EQ(Fetch(folder_, "a"), 1);
    EXPECT_EQ(Fetch(folder_, "a"), 0);
  }
}

TEST_F(DiskCacheTest, WorksWithoutAFolder) {
  for (const std::string& folder : {scratch_.Write("file", "") + "/cache", std::string()}) {
    EXPECT_EQ(Fetch(folder, "a"), 1);
    EXPECT_EQ(Fetch(folder, "a"), 1);
  }
}

}  // namespace
}  // namespace pipeshard::cuda
