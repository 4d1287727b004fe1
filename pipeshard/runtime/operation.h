#pragma once

namespace pipeshard {

// Work that is prepared once, with its addresses, and enqueued many times: a task or a
// communication. It belongs to the device that prepared it, and must not outlive it.
class Operation {
 public:
  virtual ~Operation() = default;
};

}  // namespace pipeshard
