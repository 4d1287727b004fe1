// Collectives that run beside the later kernels of their task.
#pragma once

#include "pipeshard/plan/query/queries.h"

namespace pipeshard {

// Theirs, whichever stream the task has.
inline constexpr int kSideStream = kMaxStreams - 1;

inline int StreamOf(const proto::Kernel& kernel, int stream_of_task) {
  return kernel.collective().runs_beside() ? kSideStream : stream_of_task;
}

// The first kernel that must wait for such a collective, or else the count of the task's kernels.
// It is never inside a batch.
int OverlapEnd(const proto::Task& task, int collective);

}  // namespace pipeshard
