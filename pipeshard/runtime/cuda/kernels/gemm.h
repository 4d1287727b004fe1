// Matrix products on cuBLASLt.
#pragma once

#include <optional>

#include "pipeshard/runtime/cuda/kernels/launch_steps.h"

namespace pipeshard::cuda {

// What cuBLASLt's fastest kernels, its 8-bit ones and its epilogues need of an address.
inline constexpr int64_t kGemmAlignment = 16;

// c = alpha a b + bias + (if it accumulates: the addend, or else c), with sums in float32. The
// views are as LayOutGemm takes them, and of types that cuBLASLt combines.
struct Gemm {
  proto::View a;
  proto::View b;
  proto::View c;
  int64_t workspace_bytes = 0;  // At the start of the scratch.
  float alpha = 1;
  bool accumulate = false;
  // These three are aligned to kGemmAlignment.
  std::optional<proto::View> scalars = {};  // GemmScalars that replace `alpha` and `accumulate`.
  std::optional<proto::View> scale = {};    // One more float32 factor, for 8-bit operands only.
  std::optional<proto::View> bias = {};
  std::optional<proto::View> addend = {};  // With c's type and strides, and aligned as well as c.
  // If there is one, it gets that sum, and c its GELU. They are alike, dense, aligned and matrices.
  std::optional<proto::View> before_gelu = {};
};

// Chooses the algorithm, which gives the same bits in every run. Fails if cuBLASLt has none.
absl::StatusOr<LaunchStep> GemmStep(const Gemm& gemm, KernelContext& context);

}  // namespace pipeshard::cuda
