// Which calls of cuBLASLt a product or attention makes. The kernel suites check their results.
#include <gtest/gtest.h>

#include "pipeshard/plan/backends/cuda_scratch.h"
#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/cuda/driver/resources.h"
#include "pipeshard/runtime/cuda/kernels/gemm.h"
#include "pipeshard/runtime/cuda/kernels/gemm_layout.h"
#include "tests/runtime/cuda/standin/cublaslt.h"
#include "tests/support/status_matchers.h"

namespace pipeshard::cuda {
namespace {

using proto::BFLOAT16;
using proto::FLOAT32;
using proto::FLOAT8_E4M3;
using proto::FLOAT8_E5M2;
using standin::LtProduct;

proto::View ViewOf(proto::ElementType type, const Shape& shape, const Shape& strides = {},
                   int64_t offset = 0) {
  proto::View view = ViewOfScratch(offset, type, shape);
  view.set_slot(0);
  if (!strides.empty()) view.mutable_strides()->Assign(strides.begin(), strides.end());
  return view;
}

// Each view gets a slot of its own.
proto::Kernel WithViews(proto::Kernel kernel, const std::vector<proto::View>& inputs,
                        const std::vector<proto::View>& outputs) {
  kernel.mutable_inputs()->Add(inputs.begin(), inputs.end());
  kernel.mutable_outputs()->Add(outputs.begin(), outputs.end());
  int slot = 0;
  for (proto::View& view : *kernel.mutable_inputs()) view.set_slot(slot++);
  for (proto::View& view : *kernel.mutable_outputs()) view.set_slot(slot++);
  EXPECT_OK(CheckKernel(kernel));
  return kernel;
}

proto::Kernel ProductOf(const std::vector<proto::View>& inputs, const proto::View& result) {
  proto::Kernel kernel;
  kernel.mutable_matmul();
  return WithViews(kernel, inputs, {result});
}

proto::Kernel CausalGradient(const Shape& queries, const Shape& keys) {
  proto::Kernel kernel;
  kernel.mutable_attention_gradient()->set_causal(true);
  const proto::View q = ViewOf(BFLOAT16, queries);
  const proto::View k = ViewOf(BFLOAT16, keys);
  return WithViews(kernel, {q, q, k, k}, {q, k, k});
}

TEST(GemmLayoutTest, SwapsTheOperandsAndTransposesOnlyColumnMajorOnes) {
  const proto::View c = ViewOf(FLOAT32, {2, 4});
  GemmLayout layout = LayOutGemm(ViewOf(FLOAT32, {2, 3}, {8, 1}), ViewOf(FLOAT32, {3, 4}), c);
  EXPECT_EQ(layout.matrices[0], (GemmMatrix{false, 4, 3, 4, 0, 16}));
  EXPECT_EQ(layout.matrices[1], (GemmMatrix{false, 3, 2, 8, 0, 32}));
  EXPECT_EQ(layout.matrices[2], (GemmMatrix{false, 4, 2, 4, 0, 16}));

  layout = LayOutGemm(ViewOf(FLOAT32, {2, 3}, {1, 64}), ViewOf(FLOAT32, {3, 4}, {1, 8}, 4), c);
  EXPECT_EQ(layout.matrices[0], (GemmMatrix{true, 3, 4, 8, 0, 4}));
  EXPECT_EQ(layout.matrices[1], (GemmMatrix{true, 2, 3, 64, 0, kBufferAlignment}));
}

TEST(GemmLayoutTest, IgnoresTheStrideOfASingleRowOrColumn) {
  const GemmLayout layout = LayOutGemm(ViewOf(FLOAT32, {1, 4}, {0, 1}),
                                       ViewOf(FLOAT32, {4, 1}, {5, 0}), ViewOf(FLOAT32, {1, 1}));
  EXPECT_EQ(layout.matrices[0], (GemmMatrix{false, 1, 4, 5, 0, 4}));
  EXPECT_EQ(layout.matrices[1], (GemmMatrix{false, 4, 1, 4, 0, 16}));
}

TEST(GemmLayoutTest, MergesBatchesWithACommonStrideAndLoopsOverTheRest) {
  const proto::View dense = ViewOf(FLOAT32, {2, 1, 3, 5, 4, 4});
  GemmLayout layout = LayOutGemm(dense, dense, dense);
  EXPECT_EQ(layout.batches, 30);
  EXPECT_TRUE(layout.loops.empty());

  layout = LayOutGemm(dense, ViewOf(FLOAT32, ShapeOf(dense), {17, 9, 0, 0, 4, 1}), dense);
  EXPECT_EQ(layout.batches, 15);
  EXPECT_EQ(layout.loops, (std::vector<GemmLoop>{{2, {68, 960, 960}}}));
  EXPECT_EQ(layout.matrices[0], (GemmMatrix{false, 4, 4, 4, 0, 4}));
  EXPECT_EQ(layout.matrices[1].batch_stride, 16);

  const proto::View many = ViewOf(FLOAT32, {100000, 1, 1});
  layout = LayOutGemm(many, many, many);
  EXPECT_EQ(layout.batches, 50000);
  EXPECT_EQ(layout.loops, (std::vector<GemmLoop>{{2, {200000, 200000, 200000}}}));
}

TEST(ProductScratchTest, IsSmallForSmallKernelsAndLinearInAttentionsLength) {
  const proto::View small = ViewOf(FLOAT32, {32, 32});
  EXPECT_LE(CudaScratchBytes(ProductOf({small, small}, small)), 4096);
  const auto bytes = [](int64_t length) {
    return CudaScratchBytes(CausalGradient({1, 8, length, 64}, {1, 2, length, 64}));
  };
  for (int64_t length = 8192; length < (1 << 24); length *= 2) {
    EXPECT_LE(bytes(2 * length), 2 * bytes(length)) << length;
  }
  EXPECT_GT(CudaScratchBytes(CausalGradient({1, kMaxElements, 1, 1}, {1, 1, kMaxElements, 1})),
            kMaxElements);
}

class ProductCallsTest : public ::testing::Test {
 protected:
  absl::StatusOr<std::vector<LtProduct>> CallsOf(const proto::Kernel& kernel,
                                                 int architecture = 90) {
    Resources resources(0);
    ASSIGN_OR_RETURN(const cudaStream_t stream, resources.CreateStream(/*urgent=*/false));
    KernelContext context(architecture, /*multiprocessors=*/1);
    ASSIGN_OR_RETURN(const auto prepared, PrepareCudaKernel(kernel, {}, context));
    std::vector<std::byte*> slots;
    for (const auto* views : {&kernel.inputs(), &kernel.outputs()}) {
      for (const proto::View& view : *views) {
        ASSIGN_OR_RETURN(slots.emplace_back(), resources.AllocateOnDevice(ByteRange(view).end));
      }
    }
    ASSIGN_OR_RETURN(std::byte* const scratch,
                     resources.AllocateOnDevice(CudaScratchBytes(kernel)));
    RETURN_IF_ERROR(prepared->Launch({.slots = slots, .scratch = scratch, .stream = stream}));
    CUDA_TRY(cudaStreamSynchronize, stream);
    return std::exchange(watcher_.products, {});
  }

  LtProduct OnlyCallOf(const proto::Kernel& kernel, int architecture = 90) {
    const absl::StatusOr<std::vector<LtProduct>> calls = CallsOf(kernel, architecture);
    EXPECT_OK(calls);
    EXPECT_EQ(calls.value().size(), 1);
    return calls.value().at(0);
  }

  standin::LtWatcher watcher_;
};

TEST_F(ProductCallsTest, AnAlignedBiasIsAnEpilogueIfThereIsOne) {
  const proto::View x = ViewOf(BFLOAT16, {16, 16});
  const proto::Kernel aligned = ProductOf({x, x, ViewOf(BFLOAT16, {16})}, x);
  EXPECT_TRUE(OnlyCallOf(aligned).has_bias());
  EXPECT_FALSE(OnlyCallOf(ProductOf({x, x, ViewOf(BFLOAT16, {16}, {1}, 2)}, x)).has_bias());
  watcher_.withholds_epilogues = true;
  EXPECT_FALSE(OnlyCallOf(aligned).has_bias());
}

TEST_F(ProductCallsTest, BytesAreMultipliedAsSuchInAnyOrderFromSm89On) {
  for (const Shape& a : {Shape{16, 1}, Shape{1, 16}, Shape{17, 1}}) {
    for (const Shape& b : {Shape{16, 1}, Shape{1, 16}}) {
      const proto::Kernel kernel =
          ProductOf({ViewOf(FLOAT8_E5M2, {16, 16}, a), ViewOf(FLOAT8_E4M3, {16, 16}, b),
                     ViewOf(FLOAT32, {}, {}, 4), ViewOf(BFLOAT16, {16})},
                    ViewOf(BFLOAT16, {16, 16}));
      const LtProduct call = OnlyCallOf(kernel, 89);
      EXPECT_EQ(call.a.type, CUDA_R_8F_E4M3);
      EXPECT_EQ(call.b.type, CUDA_R_8F_E5M2);
      EXPECT_TRUE(call.has_bias());
      EXPECT_EQ(OnlyCallOf(kernel, 80).a.type, CUDA_R_16BF);
    }
  }
}

TEST_F(ProductCallsTest, BytesThatNoAlgorithmTakesAreWidened) {
  const proto::View result = ViewOf(FLOAT32, {16, 16});
  const auto type_of = [&](proto::ElementType type, int64_t depth) {
    return OnlyCallOf(ProductOf({ViewOf(type, {16, depth}), ViewOf(type, {depth, 16})}, result))
        .a.type;
  };
  EXPECT_EQ(type_of(FLOAT8_E4M3, 16), CUDA_R_8F_E4M3);
  EXPECT_EQ(type_of(FLOAT8_E4M3, 24), CUDA_R_16BF);
  EXPECT_EQ(type_of(FLOAT8_E5M2, 16), CUDA_R_16BF);
  watcher_.withholds_float8 = true;
  EXPECT_EQ(type_of(FLOAT8_E4M3, 16), CUDA_R_16BF);
}

TEST_F(ProductCallsTest, TheStandInRefusesWhatTheManualDoes) {
  Resources resources(0);
  ASSERT_OK(resources.CreateStream(/*urgent=*/false));
  KernelContext context(90, /*multiprocessors=*/1);
  const auto is_taken = [&](const proto::View& a, const proto::View& b, proto::ElementType result) {
    return GemmStep({a, b, ViewOf(result, {16, 16})}, context).ok();
  };
  const proto::View rows = ViewOf(FLOAT8_E4M3, {16, 16});
  const proto::View columns = ViewOf(FLOAT8_E4M3, {16, 16}, {1, 16});
  const proto::View floats = ViewOf(FLOAT32, {16, 16});
  EXPECT_TRUE(is_taken(rows, columns, FLOAT32));
  EXPECT_FALSE(is_taken(rows, rows, FLOAT32));
  EXPECT_FALSE(is_taken(ViewOf(FLOAT8_E4M3, {16, 16}, {24, 1}), columns, FLOAT32));
  EXPECT_FALSE(is_taken(floats, ViewOf(BFLOAT16, {16, 16}), FLOAT32));
  EXPECT_FALSE(is_taken(floats, floats, BFLOAT16));
}

TEST_F(ProductCallsTest, AttentionBatchesAllHeadsInBFloat16AndSkipsHiddenKeys) {
  ASSERT_OK_AND_ASSIGN(const auto calls, CallsOf(CausalGradient({2, 4, 300, 5}, {2, 2, 300, 5})));
  ASSERT_EQ(calls.size(), 10);
  for (const LtProduct& call : calls) {
    EXPECT_EQ(call.a.type, CUDA_R_16BF);
    EXPECT_EQ(call.d.batches, 4);
    EXPECT_EQ((call.a.leading | call.b.leading | call.d.leading) % 8, 0);
  }
  EXPECT_EQ(calls[0].d.rows, 256);
  EXPECT_EQ(calls[5].d.rows, 304);
}

}  // namespace
}  // namespace pipeshard::cuda
