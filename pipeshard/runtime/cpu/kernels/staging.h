// Kernels compute in float32. This is how they see operands that may be stored as bfloat16.
#pragma once

#include "pipeshard/plan/scratch.h"
#include "pipeshard/runtime/cpu/kernels/families.h"
#include "pipeshard/runtime/cpu/kernels/matrix.h"

namespace pipeshard::cpu {

// Where a float view begins, as a matrix with the given strides.
inline StoredMatrix StoredStart(const proto::View& view, const KernelArguments& arguments,
                                int64_t row_stride = 0, int64_t column_stride = 1) {
  return {Start<std::byte>(view, arguments), row_stride, column_stride,
          view.type() == proto::BFLOAT16};
}

// A dense float view, taken one run of elements at a time. Float32 is used where it lies, and
// bfloat16 passes through a buffer. A run has at most kStagingBlock elements, or else one row.
class Staged {
 public:
  Staged(StoredMatrix stored, float* buffer) : stored_(stored), buffer_(buffer) {}

  // Valid until the next call.
  const float* Read(int64_t first, int64_t count) const {
    if (stored_.is_narrow) LoadMatrix(1, count, stored_.From(0, first), {buffer_});
    return Draft(first);
  }

  // Where to compute the run that begins at `first`. It counts once it is committed.
  float* Draft(int64_t first) const {
    return stored_.is_narrow ? buffer_ : stored_.As<float>().data + first;
  }
  void Commit(int64_t first, int64_t count) const {
    if (stored_.is_narrow) StoreMatrix(1, count, {buffer_}, stored_.From(0, first));
  }

  float Get(int64_t index) const {
    return stored_.is_narrow ? static_cast<float>(stored_.As<BFloat16>().data[index])
                             : *Draft(index);
  }
  void Set(int64_t index, float value) const {
    *Draft(index) = value;
    Commit(index, 1);
  }

 private:
  StoredMatrix stored_;
  float* buffer_;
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
    auto* buffer = reinterpret_cast<float*>(std::exchange(next_, next_ + StagingBytes(view)));
    return {StoredStart(view, arguments_), buffer};
  }

  const proto::Kernel& kernel_;
  const KernelArguments& arguments_;
  std::byte* next_;
};

}  // namespace pipeshard::cpu
