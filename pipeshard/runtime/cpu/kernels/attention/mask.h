// Applies attention's mask to one block of queries at a time. Bounds on its inputs decide most keys
// in long runs, so the mask is computed only for the cells along its edges.
#pragma once

#include <array>
#include <vector>

#include "absl/types/span.h"
#include "pipeshard/plan/backends/cpu_scratch.h"
#include "pipeshard/plan/kernels/attention_views.h"
#include "pipeshard/plan/kernels/bounds.h"
#include "pipeshard/runtime/cpu/kernels/common/kernel.h"
#include "pipeshard/runtime/cpu/kernels/common/matrix.h"
#include "pipeshard/runtime/cpu/kernels/step_functions.h"

namespace pipeshard::cpu {

// At most kAttentionBlock consecutive queries of one head.
struct QueryBlock {
  int64_t batch = 0;
  int64_t head = 0;
  int64_t first = 0;
  int64_t queries = 0;
  int64_t keys = 0;  // That causality shows the last of them.
};

// Consecutive keys that a block may see. Its scores leave out all others, and have these from `row`
// on.
struct KeyRun {
  int64_t first = 0;
  int64_t keys = 0;
  int64_t row = 0;
  bool has_addends = false;  // Or else the mask is 0 for all of them.
};

// A kernel's mask, as it is prepared once. A bias is a mask without steps.
struct MaskProgram {
  explicit MaskProgram(const AttentionViews& views);

  struct Step {
    proto::Function function = proto::FN_CONSTANT;
    DType dtype = DType::kFloat32;
    double constant = 0;
    StepFunction run = nullptr;
    std::array<int, 3> operands = {};
  };

  std::vector<proto::View> inputs;  // None if the kernel has no mask.
  std::vector<Step> steps;
  int result = 0;
  MaskScratch scratch;
};

// One run of a kernel. It takes the start of the scratch.
class BlockMask {
 public:
  BlockMask(const MaskProgram& program, const KernelArguments& arguments);

  // Keys with a bias of kMaskedBias or less are left out too, unless `keeps_finite`.
  void Find(const QueryBlock& block, bool keeps_finite);

  absl::Span<const KeyRun> runs() const { return {runs_, count_}; }
  int64_t rows() const { return count_ == 0 ? 0 : runs().back().row + runs().back().keys; }
  // [row, query], for the runs that have some.
  Matrix<float> addends() const { return {addends_, kAttentionBlock}; }
  // Whether a key was left out that a query would weigh, if it saw no better one.
  bool left_out_finite() const { return left_out_finite_; }

 private:
  std::byte* Register(int value) const;
  const std::byte* StartOf(const proto::View& input) const;
  Bounds Scan(const proto::View& input, int dim, int64_t first, int64_t count) const;
  void BuildTrees();
  Bounds BoundsAt(int64_t node);
  void Visit(int64_t node, int64_t first, int64_t keys);
  void Load(int input, int64_t first, int64_t keys);
  void Compute(int64_t first, int64_t keys);
  bool LeavesOut(double largest);
  void Add(int64_t first, int64_t keys, bool has_addends);

  const MaskProgram& program_;
  const KernelArguments& arguments_;
  KeyRun only_run_;
  float* addends_;
  Bounds* trees_;
  Bounds* bounds_;
  KeyRun* runs_;
  size_t count_ = 0;
  QueryBlock block_ = {.batch = -1};
  bool keeps_finite_ = false;
  bool left_out_finite_ = false;
};

}  // namespace pipeshard::cpu
