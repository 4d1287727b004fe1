// What the executor needs from a kind of device. Unless a comment says otherwise, a device and
// everything that it creates are used by one thread, the one that created the device. What a device
// creates must not outlive it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pipeshard/plan/query/mesh_place.h"
#include "pipeshard/runtime/communicator.h"
#include "pipeshard/runtime/operation.h"

namespace pipeshard {

// A point in a stream, for other streams of the device to wait on.
class Event {
 public:
  virtual ~Event() = default;
};

// When a stream's entry began and ended, on ClockNanoseconds; 0 until then. Any thread may read it.
struct Timing {
  std::atomic<int64_t> begin = 0;
  std::atomic<int64_t> end = 0;
};

// Runs its entries in order. No call blocks or allocates; errors surface in Device::Synchronize.
class Stream {
 public:
  virtual ~Stream() = default;

  // Raises its capacity to at least that. It must be empty, and this call does allocate.
  virtual void Reserve(int capacity) = 0;

  // `name` is for messages. Both must live until the device has been synchronized.
  virtual void Enqueue(Operation& operation, const std::string& name) = 0;
  virtual void Record(Event& event) = 0;
  // Holds back later entries until the latest Record before this call has been reached.
  virtual void Wait(Event& event) = 0;
  // Times the entry that was added last. The timing must be all zeros, and live as long as `name`.
  virtual void TimeLast(Timing& timing) = 0;
};

// Kernels that follow each other in a task.
using KernelRun = absl::Span<const proto::Kernel* const>;

struct TaskArguments {
  std::vector<std::byte*> slots;  // Device addresses; null for a slot that the task leaves alone.
  std::byte* scratch = nullptr;
  int64_t first_row = 0;
  MeshPlace place;
};

// Bytes that have gone to a device ahead of their use.
class Upload {
 public:
  virtual ~Upload() = default;

  // Does for the next so many what Device::CopyIn does.
  virtual absl::Status CopyNext(int64_t bytes, std::byte* target) = 0;
};

class Device {
 public:
  virtual ~Device() = default;

  // The device address of its memory.
  virtual std::byte* arena() const = 0;
  // Gives up the device's second region of memory, and reserves one of that size, zeroed. After an
  // error there is none. No device of the host may be running.
  virtual absl::StatusOr<std::byte*> ReplaceWorkspace(int64_t bytes) = 0;
  // Any thread may copy while the streams are empty.
  virtual absl::Status CopyIn(absl::Span<const std::byte> host, std::byte* target) = 0;
  virtual absl::Status CopyOut(const std::byte* source, absl::Span<std::byte> host) = 0;

  // A device with memory of its own makes room for uploads of that size, if `spared_bytes` are then
  // still free. It is called once.
  virtual absl::Status ReserveUploads(int64_t /*bytes*/, int64_t /*spared_bytes*/) {
    return absl::OkStatus();
  }
  // For any thread, also while the streams run. Null if there is no room.
  virtual absl::StatusOr<std::unique_ptr<Upload>> BeginUpload(
      absl::Span<const std::byte> /*host*/) {
    return nullptr;
  }

  // The stream takes up to `capacity` entries between two calls of Synchronize.
  virtual Stream& AddStream(int capacity) = 0;
  virtual std::unique_ptr<Event> CreateEvent() = 0;
  virtual std::unique_ptr<Communicator> CreateCommunicator(CommunicatorSpec spec) = 0;
  // The kernels must be verified, hold no collective, and outlive the back end, or else the first
  // ForgetUnusedTasks after the result's end.
  virtual std::unique_ptr<Operation> PrepareTask(KernelRun kernels, TaskArguments arguments) = 0;
  // Frees what was prepared for operations that have ended. No device of the host may be running.
  virtual void ForgetUnusedTasks() = 0;

  // These two come, in this order, between creating or preparing something and its first use.
  // The first gives any error of those calls, and waits for no other device.
  virtual absl::Status FinishLoading() = 0;
  // `keys` has those of every host's back end, and each network must be connected. It may wait for
  // the other ranks of the communicators to call it too, until Abort.
  virtual absl::Status Connect(const CommunicatorKeys& keys) = 0;

  // For the user: which of the prepared kernels take a slower path than their usual one, and why.
  virtual std::vector<std::string> notes() const { return {}; }

  // Returns when every stream is empty, or with the first error, which names its operation. After
  // Abort it returns kAborted, naming what is unfinished and the ranks that it waits for. A device
  // runs nothing after an error.
  virtual absl::Status Synchronize() = 0;

  // These three are for any thread, so that a watchdog can put a deadline on Synchronize.
  virtual void Abort() = 0;
  // Rises with each kernel and each transfer that finishes.
  virtual int64_t progress() const = 0;
  // The name of the operation whose kernel is running; null if there is none.
  virtual const std::string* running() const = 0;
};

// One host's devices of one kind, for one job. It is thread-safe, and must outlive them.
class Backend {
 public:
  virtual ~Backend() = default;

  // Reserves the device's arena, or says why it cannot. `index` counts the host's devices.
  virtual absl::StatusOr<std::unique_ptr<Device>> CreateDevice(int index, int64_t arena_bytes) = 0;
  // The keys that this host has made so far. Of each communicator, at most one host has any.
  virtual CommunicatorKeys keys() const = 0;
};

}  // namespace pipeshard
