// Queues work, and runs it on one thread, as late and as far out of order as the streams allow.
#include "tests/runtime/cuda/standin/work.h"

#include <algorithm>
#include <random>
#include <thread>

#include "absl/strings/str_cat.h"
#include "tests/runtime/cuda/standin/state.h"

namespace pipeshard::standin {
namespace {

// How long work lies in its queue if no host asks for it.
constexpr std::chrono::milliseconds kDelay(2);

std::vector<Stream*> ReadyStreams() {
  std::vector<Stream*> ready;
  for (Stream* stream : TheRuntime().streams) {
    if (!stream->busy && !stream->queue.empty() && HasFinished(stream->queue.front().after)) {
      ready.push_back(stream);
    }
  }
  return ready;
}

// Mostly the one whose work was issued last. Priorities are only hints, so they do not count.
Stream& Choose(const std::vector<Stream*>& ready, std::minstd_rand& random) {
  if (random() % 4 == 0) return *ready[random() % ready.size()];
  return **std::max_element(ready.begin(), ready.end(), [](const Stream* a, const Stream* b) {
    return a->queue.front().ticket < b->queue.front().ticket;
  });
}

void RunFirst(Lock& lock, Stream& stream) {
  stream.busy = true;
  const bool finishes_later = stream.queue.front().finishes_later;
  if (std::function<void()> run = std::move(stream.queue.front().run)) {
    lock.unlock();
    cudaSetDevice(stream.device);
    run();
    run = nullptr;  // What it holds may call the runtime when it is destroyed.
    lock.lock();
  }
  if (!finishes_later) Finish(stream);
}

[[noreturn]] void RunWork() {
  ActAsDevice();
  Runtime& runtime = TheRuntime();
  std::minstd_rand random(Seed());
  Lock lock = LockRuntime();
  while (true) {
    runtime.work_changed.wait(lock, [] { return !ReadyStreams().empty(); });
    runtime.work_changed.wait_for(lock, kDelay, [&] { return runtime.hurry; });
    for (auto ready = ReadyStreams(); !ready.empty(); ready = ReadyStreams()) {
      RunFirst(lock, Choose(ready, random));
    }
    runtime.hurry = std::any_of(runtime.streams.begin(), runtime.streams.end(),
                                [](const Stream* stream) { return stream->busy; });
    runtime.progressed.notify_all();
  }
}

void JoinLegacyStream(Stream& stream) {
  if (!stream.blocking) return;
  const Stream* const legacy = TheRuntime().devices[stream.device].legacy_stream;
  for (const Stream* other : TheRuntime().streams) {
    if (other != &stream && other->device == stream.device && other->blocking &&
        (other == legacy || &stream == legacy)) {
      Merge(stream.clock, other->clock);
    }
  }
}

cudaError_t CheckAccess(const Stream& stream, const std::string& name, const Access& access) {
  const Allocation* const memory = FindAllocation(access.data, access.bytes);
  const char* const verb = access.writes ? " writes " : " reads ";
  if (memory == nullptr || (!memory->pinned && memory->device != stream.device)) {
    return Refuse(absl::StrCat(name, verb, access.bytes, " bytes outside the memory of device ",
                               stream.device));
  }
  if (const PastAccess* const past = FindConflict(access, stream.clock)) {
    return Refuse(absl::StrCat("a missing event wait: ", name, verb, "memory that ", *past->name,
                               past->writes ? " writes" : " reads", " on another stream"));
  }
  return cudaSuccess;
}

void Queue(Stream& stream, Work work) {
  static std::once_flag started;
  std::call_once(started, [] { std::thread(RunWork).detach(); });
  std::erase_if(stream.clock, [](const auto& entry) { return entry.second <= entry.first->seen; });
  AskedSinceIssue().clear();
  Merge(work.after, stream.clock);
  work.ticket = stream.issued = stream.clock[&stream] = ++TheRuntime().last_ticket;
  const auto name = std::make_shared<const std::string>(std::move(work.name));
  for (const Access& access : work.accesses) {
    const auto begin = reinterpret_cast<uintptr_t>(access.data);
    stream.accesses.push_back({begin, begin + access.bytes, access.writes, work.ticket, name});
  }
  stream.queue.push_back(std::move(work));
  if (stream.queue.size() == 1) TheRuntime().work_changed.notify_one();
}

}  // namespace

Runtime& TheRuntime() {
  static auto* const runtime = new Runtime;  // Its threads outlive main.
  return *runtime;
}

Lock LockRuntime() { return Lock(TheRuntime().mutex); }

std::set<const void*>& AskedSinceIssue() {
  thread_local std::set<const void*> asked;
  return asked;
}

cudaError_t Submit(Stream& stream, Work work) {
  if (const cudaError_t error = StickyError()) return error;
  if (stream.capture != nullptr) {
    Capture(stream, std::move(work));
    return cudaSuccess;
  }
  JoinLegacyStream(stream);
  std::erase_if(work.accesses, [](const Access& access) { return access.bytes == 0; });
  for (const Access& access : work.accesses) {
    if (const cudaError_t error = CheckAccess(stream, work.name, access)) return error;
  }
  Queue(stream, std::move(work));
  return cudaSuccess;
}

cudaError_t SubmitOnCurrentDevice(cudaStream_t handle, Work work) {
  Stream* const stream = FindStream(handle);
  if (stream == nullptr) return Refuse(absl::StrCat(work.name, " is given no live stream"));
  if (stream->device != CurrentDevice()) {
    return Refuse(absl::StrCat("a wrong current device: ", work.name, " is for a stream of device ",
                               stream->device, ", but device ", CurrentDevice(), " is current"));
  }
  return Submit(*stream, std::move(work));
}

cudaError_t Enqueue(cudaStream_t stream, std::string name, std::vector<Access> accesses,
                    std::function<void()> run) {
  const Lock lock = LockRuntime();
  return SubmitOnCurrentDevice(stream, {std::move(name), std::move(accesses), std::move(run)});
}

void Join(Stream& stream, const Clock& clock) {
  Merge(stream.clock, clock);
  Queue(stream, {});
}

void Finish(Stream& stream) {
  const bool finishes_later = stream.queue.front().finishes_later;
  stream.finished = stream.queue.front().ticket;
  stream.queue.pop_front();
  stream.busy = false;
  if (finishes_later) TheRuntime().work_changed.notify_one();
  if (finishes_later || stream.queue.empty()) TheRuntime().progressed.notify_all();
}

cudaError_t Await(Lock& lock, const Clock& clock) {
  Runtime& runtime = TheRuntime();
  // A violation is noted without the lock, so it wakes nobody.
  constexpr std::chrono::milliseconds kRecheck(20);
  while (!HasFinished(clock) && StickyError() == cudaSuccess) {
    runtime.hurry = true;
    runtime.work_changed.notify_one();
    runtime.progressed.wait_for(lock, kRecheck);
  }
  if (HasFinished(clock)) Observe(clock);
  return StickyError();
}

}  // namespace pipeshard::standin
