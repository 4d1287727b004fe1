// Streams, events and host functions.
#include <algorithm>
#include <thread>

#include "absl/strings/str_cat.h"
#include "tests/runtime/cuda/standin/state.h"

namespace pipeshard::standin {
namespace {

constexpr int kGreatestPriority = -5;

// A thread that polls between its launches would see work finish by luck, which hides a missing
// wait. So it learns of nothing new until it asks again without having issued anything.
bool IsTooEarly(const void* handle, const Clock& clock) {
  const auto is_known = [](const auto& entry) { return entry.second <= entry.first->seen; };
  return !std::all_of(clock.begin(), clock.end(), is_known) &&
         AskedSinceIssue().insert(handle).second;
}

// A caller that polls would take the processor from the work, so "not ready" comes after a pause.
cudaError_t Query(Lock& lock, const void* handle, const Clock& clock) {
  if (const cudaError_t error = StickyError()) return error;
  if (IsTooEarly(handle, clock)) return cudaErrorNotReady;
  if (HasFinished(clock)) {
    Observe(clock);
    return cudaSuccess;
  }
  Runtime& runtime = TheRuntime();
  if (!runtime.hurry) runtime.work_changed.notify_one();
  runtime.hurry = true;
  runtime.progressed.wait_for(lock, std::chrono::microseconds(200));
  return cudaErrorNotReady;
}

cudaError_t RefuseHandle(const char* call) {
  return Refuse(absl::StrCat(call, " is given a stream or an event that is not live"));
}

bool IsLive(cudaEvent_t event) { return TheRuntime().events.contains(event); }

// An event that was never recorded counts as finished.
Clock ClockOf(cudaEvent_t event) { return event->mark == nullptr ? Clock() : event->mark->clock; }

// The manual lets host functions run one at a time, so those of a device do.
void RunHostFunction(Stream* stream, cudaHostFn_t function, void* argument) {
  static auto* const turns = new std::vector<std::mutex>(DeviceCount());
  {
    const std::lock_guard turn((*turns)[stream->device]);
    function(argument);
  }
  const Lock lock = LockRuntime();
  --TheRuntime().host_functions;
  Finish(*stream);
}

}  // namespace

Stream* AddStream(bool blocking, int priority) {
  return TheRuntime().streams.emplace_back(
      new Stream{.device = CurrentDevice(), .priority = priority, .blocking = blocking});
}

Stream* FindStream(cudaStream_t handle) {
  Runtime& runtime = TheRuntime();
  if (handle == nullptr || handle == cudaStreamLegacy || handle == cudaStreamPerThread) {
    thread_local std::map<int, Stream*> own;
    Stream*& stream = handle == cudaStreamPerThread
                          ? own[CurrentDevice()]
                          : runtime.devices[CurrentDevice()].legacy_stream;
    if (stream == nullptr) stream = AddStream(/*blocking=*/true, 0);
    return stream;
  }
  const bool known = std::count(runtime.streams.begin(), runtime.streams.end(), handle) > 0;
  return known && !handle->destroyed ? handle : nullptr;
}

}  // namespace pipeshard::standin

using namespace pipeshard::standin;

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least != nullptr) *least = 0;
  if (greatest != nullptr) *greatest = kGreatestPriority;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  if (DeviceCount() == 0) return Fail(cudaErrorNoDevice);
  if (flags > cudaStreamNonBlocking) return Fail(cudaErrorInvalidValue);
  const Lock lock = LockRuntime();
  *stream = AddStream(flags == cudaStreamDefault, std::clamp(priority, kGreatestPriority, 0));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int* priority) {
  const Lock lock = LockRuntime();
  const Stream* const stream = FindStream(handle);
  if (stream == nullptr) return RefuseHandle(__func__);
  *priority = stream->priority;
  return cudaSuccess;
}

// Its work still runs.
cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  const Lock lock = LockRuntime();
  if (handle == nullptr || FindStream(handle) != handle) return RefuseHandle(__func__);
  handle->destroyed = true;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  Lock lock = LockRuntime();
  const Stream* const stream = FindStream(handle);
  return stream == nullptr ? RefuseHandle(__func__) : Query(lock, stream, Clock(stream->clock));
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Lock lock = LockRuntime();
  const Stream* const stream = FindStream(handle);
  return stream == nullptr ? RefuseHandle(__func__) : Await(lock, Clock(stream->clock));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned flags) {
  const Lock lock = LockRuntime();
  Stream* const stream = FindStream(handle);
  if (stream == nullptr || !IsLive(event)) return RefuseHandle(__func__);
  if (flags != cudaEventWaitDefault) return Fail(cudaErrorInvalidValue);
  Join(*stream, ClockOf(event));
  return StickyError();
}

cudaError_t cudaLaunchHostFunc(cudaStream_t handle, cudaHostFn_t function, void* argument) {
  const Lock lock = LockRuntime();
  Stream* const stream = FindStream(handle);
  const auto start = [=] { std::thread(RunHostFunction, stream, function, argument).detach(); };
  const cudaError_t error =
      SubmitOnCurrentDevice(handle, {.name = __func__, .run = start, .finishes_later = true});
  if (error == cudaSuccess) ++TheRuntime().host_functions;
  return error;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  if (DeviceCount() == 0) return Fail(cudaErrorNoDevice);
  if (flags > (cudaEventBlockingSync | cudaEventDisableTiming)) return Fail(cudaErrorInvalidValue);
  const Lock lock = LockRuntime();
  *event = new CUevent_st{CurrentDevice(), (flags & cudaEventDisableTiming) == 0};
  TheRuntime().events.insert(*event);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const Lock lock = LockRuntime();
  if (TheRuntime().events.erase(event) == 0) return RefuseHandle(__func__);
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  const Lock lock = LockRuntime();
  Stream* const stream = FindStream(handle);
  if (stream == nullptr || !IsLive(event)) return RefuseHandle(__func__);
  if (event->device != stream->device) {
    return Refuse(absl::StrCat("a wrong current device: an event made on device ", event->device,
                               " is recorded on a stream of device ", stream->device));
  }
  const auto mark = std::make_shared<Mark>();
  Work work;
  if (event->timed) work.run = [mark] { mark->time = std::chrono::steady_clock::now(); };
  if (const cudaError_t error = Submit(*stream, std::move(work))) return error;
  mark->clock = stream->clock;
  event->mark = mark;
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Lock lock = LockRuntime();
  return IsLive(event) ? Query(lock, event, ClockOf(event)) : RefuseHandle(__func__);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Lock lock = LockRuntime();
  return IsLive(event) ? Await(lock, ClockOf(event)) : RefuseHandle(__func__);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const Lock lock = LockRuntime();
  if (!IsLive(start) || !IsLive(end)) return RefuseHandle(__func__);
  if (!start->timed || !end->timed || start->mark == nullptr || end->mark == nullptr ||
      start->device != end->device) {
    return Fail(cudaErrorInvalidResourceHandle);
  }
  if (!HasFinished(start->mark->clock) || !HasFinished(end->mark->clock)) return cudaErrorNotReady;
  *milliseconds =
      std::chrono::duration<float, std::milli>(end->mark->time - start->mark->time).count();
  return StickyError();
}
