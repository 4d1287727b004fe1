// Kernels compute in float32. This is how they see operands that may be stored as bfloat16.
#pragma once

#include "pipeshard/plan/backends/cpu_scratch.h"
#include "pipeshard/runtime/cpu/kernels/common/families.h"
#include "pipeshard/runtime/cpu/kernels/common/matrix.h"

namespace pipeshard::cpu {

// Where a float view begins, as a matrix with the given strides.
inline StoredMatrix StoredStart(const proto::View& view, const KernelArguments& arguments,
                                int64_t row_stride, int64_t column_stride) {
  return {Start<std::byte>(view, arguments), row_stride, column_stride,
          static_cast<DType>(view.type())};
}

// A dense float view, taken one run of elements at a time. Float32 is used where it lies, and
// bfloat16 passes through a buffer. A run has at most kStagingBlock elements, or else one row.
class Staged {
 public:
  explicit Staged(float* data) : floats_(data) {}
  Staged(BFloat16* data, float* buffer) : floats_(buffer), narrow_(data), step_(0) {}

  // Valid until the next call.
  const float* Read(int64_t first, int64_t count) const {
    if (is_narrow()) [[unlikely]]
      ConvertRow(narrow_ + first, count, floats_);
    return Draft(first);
  }

  // Where to compute the run that begins at `first`. It counts once it is committed.
  float* Draft(int64_t first) const { return floats_ + first * step_; }
  void Commit(int64_t first, int64_t count) const {
    if (is_narrow()) [[unlikely]]
      ConvertRow(floats_, count, narrow_ + first);
  }

  float Get(int64_t index) const {
    return is_narrow() ? static_cast<float>(narrow_[index]) : floats_[index];
  }
  void Set(int64_t index, float value) const {
    if (is_narrow()) {
      narrow_[index] = BFloat16(value);
    } else {
      floats_[index] = value;
    }
  }

 private:
  bool is_narrow() const { return step_ == 0; }

  float* floats_;  // The view, or the buffer.
  BFloat16* narrow_ = nullptr;
  int64_t step_ = 1;  // 0 if every run begins at the start of the buffer.
};

// Gives each view of a kernel its buffer in scratch. Take a view only once.
class Staging {
 public:
  Staging(const proto::Kernel& kernel, const KernelArguments& arguments)
      : kernel_(kernel), arguments_(arguments), next_(arguments.scratch) {}

  Staged Input(int index) { return Take(kernel_.inputs(index)); }
  Staged Output(int index) { return Take(kernel_.outputs(index)); }

 private:
  Staged Take(const proto::View& view) {
    if (view.type() != proto::BFLOAT16) return Staged(Start(view, arguments_));
    std::byte* buffer = std::exchange(next_, next_ + StagingBytes(view));
    return {Start<BFloat16>(view, arguments_), reinterpret_cast<float*>(buffer)};
  }

  const proto::Kernel& kernel_;
  const KernelArguments& arguments_;
  std::byte* next_;
};

}  // namespace pipeshard::cpu
