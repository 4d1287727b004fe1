// The inside of the stand-in for the CUDA runtime. Unless a comment says otherwise, a function here
// needs the runtime's lock.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "tests/runtime/cuda/standin/work.h"

namespace pipeshard::standin {

using Lock = std::unique_lock<std::mutex>;
using Stream = CUstream_st;
// Work is numbered in the order of issue, across streams.
using Ticket = int64_t;
// A vector clock: for each stream, its latest work that is ordered before some point.
using Clock = std::map<Stream*, Ticket>;

inline constexpr size_t kDeviceBytes = size_t{80} << 30;

struct Work {
  std::string name;
  std::vector<Access> accesses;
  // The device's thread calls it, without the lock.
  std::function<void()> run;
  // If set, the work holds its stream after `run`, until someone calls Finish.
  bool finishes_later = false;
  // It cannot start before these have finished. That alone does not order their accesses.
  Clock after;
  Ticket ticket = 0;
};

struct PastAccess {
  uintptr_t begin = 0;
  uintptr_t end = 0;
  bool writes = false;
  Ticket ticket = 0;
  std::shared_ptr<const std::string> name;
};

// What an event's latest record stands for.
struct Mark {
  Clock clock;
  std::chrono::steady_clock::time_point time;
};

struct Allocation {
  size_t bytes = 0;
  int device = 0;
  bool pinned = false;
  bool registered = false;  // The caller's own memory, which it has pinned.
};

struct DeviceState {
  Stream* legacy_stream = nullptr;
  size_t allocated_bytes = 0;
  int nccl_operations = 0;  // Those launched, and neither finished nor aborted.
};

struct Runtime {
  std::mutex mutex;
  std::condition_variable work_changed;  // For the thread that runs the work.
  std::condition_variable progressed;    // For hosts that wait.
  bool hurry = false;                    // A host has asked for a result.
  Ticket last_ticket = 0;
  int host_functions = 0;  // Those that have not finished.
  std::map<int, DeviceState> devices;
  // A destroyed stream stays here until the host has seen it finish. None is ever deleted.
  std::vector<Stream*> streams;
  std::set<cudaEvent_t> events;
  std::map<uintptr_t, Allocation> allocations;
};

}  // namespace pipeshard::standin

struct CUstream_st {
  int device = 0;
  int priority = 0;
  bool blocking = false;  // It synchronizes with the legacy stream.
  bool destroyed = false;
  cudaGraph_t capture = nullptr;  // While it is set, work goes there and does not run.
  bool busy = false;              // The first of `queue` has started.
  std::deque<pipeshard::standin::Work> queue;
  pipeshard::standin::Ticket issued = 0;
  pipeshard::standin::Ticket finished = 0;
  pipeshard::standin::Ticket seen = 0;  // What the host knows to have finished.
  pipeshard::standin::Clock clock;
  std::deque<pipeshard::standin::PastAccess> accesses;  // Those after `seen`.
};

struct CUevent_st {
  int device = 0;
  bool timed = false;
  std::shared_ptr<pipeshard::standin::Mark> mark;
};

namespace pipeshard::standin {

// These need no lock.
Runtime& TheRuntime();
Lock LockRuntime();
int DeviceCount();
int CurrentDevice();
std::string DeviceUuid(int device);  // The same in every process that can see it.
int IntegerFromEnvironment(const char* name, int otherwise);
uint32_t Seed();
// Makes it the thread's last error.
cudaError_t Fail(cudaError_t error);
// Calls Violation and gives its error.
cudaError_t Refuse(std::string description);
// cudaSuccess unless there has been a violation.
cudaError_t StickyError();
// Lets the calling thread touch device memory, which faults on others where the machine can tell.
void ActAsDevice();

// The allocation that holds all of the range; null if there is none.
const Allocation* FindAllocation(const void* data, size_t bytes);

Stream* AddStream(bool blocking, int priority);
// Also takes the handles of the default streams. Null if it is not a live stream.
Stream* FindStream(cudaStream_t handle);
// Checks the work as Enqueue does, but for the current device, and queues it.
cudaError_t Submit(Stream& stream, Work work);
cudaError_t SubmitOnCurrentDevice(cudaStream_t handle, Work work);
// Adds the work to the graph that the stream is capturing.
void Capture(Stream& stream, Work work);
// The streams and events that this thread has queried since it last issued work.
std::set<const void*>& AskedSinceIssue();
// Orders the stream's later work after the clock.
void Join(Stream& stream, const Clock& clock);
void Finish(Stream& stream);
// Waits for all that the clock covers, or for a violation. The clock must be the caller's own.
cudaError_t Await(Lock& lock, const Clock& clock);
// All work issued so far on the device.
Clock DeviceClock(int device);

void Merge(Clock& clock, const Clock& other);
bool HasFinished(const Clock& clock);
// Notes that the host knows all that the clock covers to have finished.
void Observe(const Clock& clock);
// An access that conflicts with this one, and is not known to come before the clock.
const PastAccess* FindConflict(const Access& access, const Clock& clock);

}  // namespace pipeshard::standin
