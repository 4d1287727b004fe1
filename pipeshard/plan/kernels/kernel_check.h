#pragma once

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

// Checks a kernel's views against the signature in kernel.proto. A back end that follows the
// signature then touches nothing outside those views.
absl::Status CheckKernel(const proto::Kernel& kernel);

// A product's optional inputs; null where it has none.
const proto::View* ProductLive(const proto::Kernel& product);
const proto::View* ProductFactor(const proto::Kernel& product);
const proto::View* ProductBias(const proto::Kernel& product);
const proto::View* ProductAddend(const proto::Kernel& product);

bool CanAccumulate(const proto::Kernel& kernel);
// Whether it adds to what that output held.
bool AddsToOutput(const proto::Kernel& kernel, int output);
// See FN_PEAK.
bool IsPeak(const proto::Kernel& kernel, int output);

// The distance between the rows of a view of rank 2 or more, whose rows are evenly spaced.
int64_t RowStride(const proto::View& view);

// Whether the last two dimensions form a matrix that a BLAS routine takes as it lies.
bool IsRowOrColumnMajor(absl::Span<const int64_t> shape, absl::Span<const int64_t> strides);

}  // namespace pipeshard
