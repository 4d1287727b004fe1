// The real cuDNN compiles the graphs of attention for a GPU that is only described. Nothing runs.
#include <cudnn.h>
#include <gtest/gtest.h>

#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/runtime/cuda/kernels/attention/paths.h"
#include "tests/support/status_matchers.h"

namespace {

cudnnBackendDescriptor_t DescribeH100();

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names.
extern "C" decltype(cudnnBackendSetAttribute) __real_cudnnBackendSetAttribute;

// The description takes the place of the stand-in's handle.
extern "C" cudnnStatus_t __wrap_cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                                         cudnnBackendAttributeName_t name,
                                                         cudnnBackendAttributeType_t type,
                                                         int64_t count, const void* values) {
  const auto describe = [&](cudnnBackendAttributeName_t as) {
    static cudnnBackendDescriptor_t gpu = DescribeH100();
    return __real_cudnnBackendSetAttribute(descriptor, as, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &gpu);
  };
  if (name == CUDNN_ATTR_OPERATIONGRAPH_HANDLE) return CUDNN_STATUS_SUCCESS;
  if (name == CUDNN_ATTR_EXECUTION_PLAN_HANDLE)
    return describe(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP);
  if (name == CUDNN_ATTR_ENGINEHEUR_MODE) describe(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP);
  return __real_cudnnBackendSetAttribute(descriptor, name, type, count, values);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace {

cudnnBackendDescriptor_t DescribeH100() {
  const std::string json = R"({"deviceVer": 900, "driverVer": 13000, "cudaDeviceId": 0,
    "deviceName": "NVIDIA H100 80GB HBM3", "multiProcessorCount": 132, "warpSize": 32,
    "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
    "regsPerBlock": 65536, "maxRegistersPerSM": 65536, "maxSharedMemoryPerBlock": 49152,
    "maxSharedMemoryPerBlockOptin": 232448, "reservedSharedMemoryPerBlock": 1024,
    "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "pciDeviceId": 0,
    "isTccDriver": 0, "supportCoopLaunch": 1, "totalGlobalMem": 85029158912,
    "smClockRateKHz": 1980000, "memClockRateKHz": 2619000, "l2CacheSize": 52428800})";
  cudnnBackendDescriptor_t gpu = nullptr;
  EXPECT_EQ(cudnnBackendCreateDescriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &gpu), 0);
  EXPECT_EQ(cudnnBackendSetAttribute(gpu, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
                                     CUDNN_TYPE_CHAR, std::ssize(json) + 1, json.c_str()),
            0);
  EXPECT_EQ(cudnnBackendFinalize(gpu), 0);
  return gpu;
}

}  // namespace

namespace pipeshard::cuda {
namespace {

// Each view has a slot of its own.
proto::Kernel AttentionOf(const Shape& queries, int64_t key_heads, bool is_gradient) {
  proto::Kernel kernel;
  (is_gradient ? kernel.mutable_attention_gradient() : kernel.mutable_attention())->set_scale(0.1F);
  const auto heads = [&](int64_t count) {
    const Shape shape = {queries[0], count, queries[2], queries[3]};
    proto::View view = ViewOfScratch(0, proto::BFLOAT16, shape);
    std::ranges::copy(PackedStrides(shape), view.mutable_strides()->begin());
    return view;
  };
  const proto::View q = heads(queries[1]);
  const proto::View k = heads(key_heads);
  const proto::View statistics =
      ViewOfScratch(0, proto::FLOAT32, {queries[0], queries[1], queries[2]});
  int slot = 0;
  for (const proto::View& view :
       is_gradient ? std::vector{q, q, k, k, q, statistics} : std::vector{q, k, k}) {
    (*kernel.add_inputs() = view).set_slot(slot++);
  }
  for (const proto::View& view : is_gradient ? std::vector{q, k, k} : std::vector{q, statistics})
    (*kernel.add_outputs() = view).set_slot(slot++);
  EXPECT_OK(CheckKernel(kernel));
  return kernel;
}

// It must also fit the scratch that a plan has.
template <typename Step>
void ExpectCompiled(Step step, const CudnnMask& mask, int64_t key_heads) {
  if (cudnnGetVersion() / 100 != 919 && cudnnGetVersion() / 100 != 920)
    GTEST_SKIP() << "driver.cc has the calls of cuDNN 9.19 and 9.20";
  for (const bool is_gradient : {false, true}) {
    KernelContext context(/*architecture=*/90, /*multiprocessors=*/132);
    EXPECT_OK(step(AttentionOf({4, 32, 4096, 64}, key_heads, is_gradient), mask,
                   /*taken_bytes=*/1 << 20, context))
        << key_heads << " key heads, gradient " << is_gradient;
  }
}

TEST(CudnnGraphsTest, FullRows) { ExpectCompiled(CudnnAttentionStep, {.causal = true}, 8); }

TEST(CudnnGraphsTest, PaddedRows) {
  ExpectCompiled(CudnnAttentionStep, {true, CudnnLengths{0, 256}}, 8);
  ExpectCompiled(CudnnAttentionStep, {false, CudnnLengths{0, 256}}, 32);
}

TEST(CudnnGraphsTest, PackedRows) {
  const CudnnMask mask = {true, CudnnLengths{0, 0}, CudnnDocuments{64, 1024, 2048, 3072}};
  for (const int64_t key_heads : {8, 32}) ExpectCompiled(PackedAttentionStep, mask, key_heads);
}

}  // namespace
}  // namespace pipeshard::cuda
