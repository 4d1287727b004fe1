#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "pipeshard/base/ids.h"
#include "pipeshard/runtime/device.h"

namespace pipeshard {

// When a device ran an instruction, or one of the runs of kernels that a task is cut into.
struct TracedSpan {
  DeviceId device;
  int instruction = 0;
  int first_kernel = 0;
  int64_t begin = 0;  // On ClockNanoseconds.
  int64_t end = 0;    // 0 if it has not finished.
};

// The times of one device's entries in one run of a program.
class DeviceTrace {
 public:
  // Entries past the first `capacity` go untimed.
  explicit DeviceTrace(int64_t capacity = 0) : timings_(capacity) {}

  // The place for the times of one more entry; null if there is no room.
  Timing* Add(int instruction, int first_kernel);

  // The streams must be empty.
  void Clear();
  // Adds the entries that have begun, in the order of Add. Any thread may call it during a run.
  void Read(DeviceId device, std::vector<TracedSpan>& spans) const;

 private:
  struct Entry {
    int instruction = 0;
    int first_kernel = 0;
  };

  std::vector<Timing> timings_;
  std::vector<Entry> entries_;
};

}  // namespace pipeshard
