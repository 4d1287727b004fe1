// How a kernel tells the host of an index that is out of range.
#pragma once

#include <cstdint>

namespace pipeshard::cuda {

// One for each device, in its memory. The first report stays.
struct Fault {
  int reporter = 0;  // 0 while there is none. A kernel claims it with atomicCAS.
  int64_t value = 0;
};

struct FaultReporter {
  Fault* fault = nullptr;
  int number = 0;  // Above 0; the device knows which kernel has it.
};

}  // namespace pipeshard::cuda
