// Runs a kernel on the stand-in and on the CPU back end, and compares what they leave in memory.
#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <random>

#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/backends/cpu_scratch.h"
#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/cpu/kernels/common/kernel.h"
#include "pipeshard/runtime/cuda/driver/resources.h"
#include "pipeshard/runtime/cuda/graph.h"
#include "pipeshard/runtime/cuda/kernels/kernel.h"
#include "tests/support/status_matchers.h"

namespace pipeshard::cuda {

class AgainstCpu : public ::testing::Test {
 protected:
  int64_t Pick(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % (most - least + 1));
  }

  // A float32 view of new memory, `shift` elements past an aligned address. It holds small whole
  // numbers, so that sums are exact in any order.
  proto::View NewView(const Shape& shape, const Shape& strides, int64_t shift) {
    const int64_t first = RoundUp(std::ssize(floats_), kBufferAlignment) + shift;
    proto::View view;
    view.set_offset(first * int64_t{sizeof(float)});
    view.mutable_shape()->Assign(shape.begin(), shape.end());
    view.mutable_strides()->Assign(strides.begin(), strides.end());
    const int64_t end = std::max(first, ByteRange(view).end / int64_t{sizeof(float)});
    while (std::ssize(floats_) <= end) floats_.push_back(static_cast<float>(Pick(-3, 3)));
    return view;
  }

  // Forgets the views afterwards, and keeps what the GPU left in the scratch.
  void ExpectSame(const proto::Kernel& kernel, const Prepared& prepared,
                  int64_t scratch_bytes = 0) {
    ASSERT_OK(CheckKernel(kernel));
    ASSERT_OK(prepared);
    std::vector<float> expected = std::exchange(floats_, {});
    std::vector<float> actual = expected;
    scratch_.assign(scratch_bytes, std::byte{0});
    ASSERT_OK(RunOnGpu(**prepared, actual));
    std::vector<std::byte> scratch(CpuScratchBytes(kernel) + kBufferAlignment);
    std::byte* aligned = &scratch[-reinterpret_cast<uintptr_t>(scratch.data()) % kBufferAlignment];
    const std::array slots = {reinterpret_cast<std::byte*>(expected.data())};
    ASSERT_OK(PrepareCpuKernel(kernel)->Run({slots, aligned}));
    for (size_t i = 0; i < expected.size(); ++i) {
      if (actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i]))) continue;
      ASSERT_NEAR(actual[i], expected[i], 2e-6)
          << "at " << i << " of " << kernel.ShortDebugString();
    }
  }

  Resources resources_{0};
  const cudaStream_t stream_ = resources_.CreateStream(/*urgent=*/false).value();
  KernelContext context_{/*architecture=*/90, /*multiprocessors=*/1};
  std::vector<float> floats_;
  std::vector<std::byte> scratch_;

 private:
  absl::Status RunOnGpu(const CudaKernel& kernel, std::vector<float>& floats) {
    const size_t bytes = floats.size() * sizeof(float);
    Resources memory(0);
    ASSIGN_OR_RETURN(std::byte* const slot, memory.AllocateOnDevice(bytes));
    ASSIGN_OR_RETURN(std::byte* const scratch, memory.AllocateOnDevice(std::ssize(scratch_)));
    RETURN_IF_ERROR(Copy(slot, floats.data(), bytes, cudaMemcpyHostToDevice));
    RETURN_IF_ERROR(Copy(scratch, scratch_.data(), scratch_.size(), cudaMemcpyHostToDevice));
    const BoundKernel bound = {&kernel, {.slots = {&slot, 1}, .scratch = scratch}};
    ASSIGN_OR_RETURN(const KernelGraph graph, KernelGraph::Capture({&bound, 1}, stream_));
    RETURN_IF_ERROR(graph.Launch(stream_));
    RETURN_IF_ERROR(Copy(scratch_.data(), scratch, scratch_.size(), cudaMemcpyDeviceToHost));
    return Copy(floats.data(), slot, bytes, cudaMemcpyDeviceToHost);
  }

  absl::Status Copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) const {
    if (bytes == 0) return absl::OkStatus();
    Resources memory(0);
    ASSIGN_OR_RETURN(std::byte* const pinned, memory.AllocatePinned(bytes));
    const bool goes_in = kind == cudaMemcpyHostToDevice;
    if (goes_in) std::memcpy(pinned, from, bytes);
    CUDA_TRY(cudaMemcpyAsync, goes_in ? to : pinned, goes_in ? pinned : from, bytes, kind, stream_);
    CUDA_TRY(cudaStreamSynchronize, stream_);
    if (!goes_in) std::memcpy(to, pinned, bytes);
    return absl::OkStatus();
  }

  std::mt19937_64 random_{11};
};

}  // namespace pipeshard::cuda
