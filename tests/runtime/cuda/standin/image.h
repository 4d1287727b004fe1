// What the stand-in for NVRTC makes, and that for cudaLibraryLoadData takes: a header, and then a
// shared object.
#pragma once

#include <cstdint>

namespace pipeshard::standin {

struct ImageHeader {
  static constexpr uint64_t kMagic = 0x6567616d6974736f;

  uint64_t magic = kMagic;
  int architecture = 75;
  int is_ptx = 1;
  int64_t bytes = 0;
};

// The object exports one for each kernel, under the kernel's name after this prefix.
inline constexpr const char* kHostKernelPrefix = "host_";

struct HostKernel {
  enum Use : int { kNumber, kReads, kWrites };
  struct Parameter {
    int bytes;
    Use use;
  };

  int most_threads;
  int count;
  const Parameter* parameters;
  // Runs the threads one after the other. Each argument is in the lowest bytes of a number.
  void (*run)(const uint64_t* arguments, unsigned blocks, unsigned threads);
};

}  // namespace pipeshard::standin
