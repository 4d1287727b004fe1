#include <gmock/gmock.h>

#include "pipeshard/plan/backends/cuda_scratch.h"
#include "pipeshard/runtime/cuda/kernels/launch_steps.h"
#include "pipeshard/runtime/cuda/kernels/live/live_product.h"
#include "tests/runtime/cuda/against_cpu.h"

namespace pipeshard::cuda {
namespace {

class LiveRowsTest : public AgainstCpu {
 protected:
  static constexpr int64_t kAll = 61;
  // Copies are free, and a chunk has 12 rows.
  static constexpr CudaLiveCosts kSmall = {
      .float_flops_per_byte = 1e-3, .least_bytes = 0, .most_copied_bytes = 1000, .grain = 4};

  // The dead rows of the matrix become zeros, so that it does not matter which of them are skipped.
  proto::View MaskOf(const proto::View& rows, int64_t live) {
    proto::View mask = NewView({kAll}, {1}, 0);
    mask.set_type(proto::BOOL);
    auto* const bools = reinterpret_cast<uint8_t*>(floats_.data()) + mask.offset();
    for (int64_t row = 0; row < kAll; ++row) {
      bools[row] = Pick(1, kAll - row) <= live ? 1 : 0;
      live -= bools[row];
      float* const first = &floats_[rows.offset() / sizeof(float) + row * rows.strides(0)];
      if (bools[row] == 0) std::fill_n(first, rows.shape(1), 0);
    }
    return mask;
  }

  void ExpectChoice(const proto::Kernel& kernel, int64_t live) {
    const CudaLiveRows layout(kernel, kSmall);
    ASSERT_THAT(layout.sizes, testing::ElementsAre(8, 16, 24, 32, 40, 48, 56));
    ExpectSame(kernel, PrepareLiveProduct(kernel, layout, context_), layout.bytes);
    EXPECT_EQ(*reinterpret_cast<int*>(&scratch_[layout.choice]),
              std::max<int64_t>(live - 1, 0) / 8);
  }
};

TEST_F(LiveRowsTest, RowsTakeTheLeastSizeThatHoldsThem) {
  for (const int64_t live : {0, 8, 9, 30, 56, 57, 61}) {
    for (int extras = 0; extras < 4; ++extras) {
      proto::Kernel kernel;
      kernel.mutable_matmul()->set_skips(proto::MatMul::ROWS);
      *kernel.add_inputs() = NewView({kAll, 8}, {12, 1}, 0);
      *kernel.add_inputs() = NewView({8, 12}, {1, 8}, 0);
      *kernel.add_inputs() = MaskOf(kernel.inputs(0), live);
      if ((extras & 1) != 0) *kernel.add_inputs() = NewView({12}, {1}, 0);
      if ((extras & 2) != 0) *kernel.add_inputs() = NewView({kAll, 12}, {12, 1}, 0);
      *kernel.add_outputs() = NewView({kAll, 12}, {12, 1}, 0);
      ExpectChoice(kernel, live);
    }
  }
}

TEST_F(LiveRowsTest, TermsAddUpOverChunks) {
  for (const int64_t live : {0, 8, 30, 56, 61}) {
    for (const bool accumulates : {false, true}) {
      proto::Kernel kernel;
      kernel.mutable_matmul()->set_skips(proto::MatMul::TERMS);
      kernel.set_accumulate(accumulates);
      *kernel.add_inputs() = NewView({8, kAll}, {1, 8}, 0);
      *kernel.add_inputs() = NewView({kAll, 12}, {16, 1}, 0);
      *kernel.add_inputs() = MaskOf(kernel.inputs(1), live);
      *kernel.add_outputs() = NewView({8, 12}, {12, 1}, 0);
      ExpectChoice(kernel, live);
    }
  }
}

TEST(LiveRowsLayoutTest, OnlyLargeProductsAreCompactedAndInBoundedMemory) {
  const auto layout_of = [](int64_t rows, int64_t depth, int64_t columns) {
    proto::Kernel kernel;
    kernel.mutable_matmul()->set_skips(proto::MatMul::ROWS);
    *kernel.add_inputs() = ViewOfScratch(0, proto::BFLOAT16, {rows, depth});
    *kernel.add_inputs() = ViewOfScratch(0, proto::BFLOAT16, {depth, columns});
    *kernel.add_inputs() = ViewOfScratch(0, proto::BOOL, {rows});
    *kernel.add_outputs() = ViewOfScratch(0, proto::BFLOAT16, {rows, columns});
    EXPECT_GE(CudaScratchBytes(kernel), CudaLiveRows(kernel).bytes);
    return CudaLiveRows(kernel);
  };
  EXPECT_TRUE(layout_of(1024, 576, 1536).sizes.empty());
  const CudaLiveRows logits = layout_of(8192, 4096, 128256);
  EXPECT_THAT(logits.sizes, testing::Contains(4096));
  EXPECT_LT(logits.bytes, int64_t{300} << 20);
}

}  // namespace
}  // namespace pipeshard::cuda
