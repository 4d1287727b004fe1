// Vector clocks over the accesses that work declares. All threads of the host count as one, since
// the stand-in cannot see how they synchronize.
#include <algorithm>

#include "tests/runtime/cuda/standin/state.h"

namespace pipeshard::standin {

void Merge(Clock& clock, const Clock& other) {
  for (const auto& [stream, ticket] : other) {
    if (ticket > stream->seen) clock[stream] = std::max(clock[stream], ticket);
  }
}

bool HasFinished(const Clock& clock) {
  return std::all_of(clock.begin(), clock.end(),
                     [](const auto& entry) { return entry.first->finished >= entry.second; });
}

void Observe(const Clock& clock) {
  for (const auto& [stream, ticket] : clock) {
    stream->seen = std::max(stream->seen, ticket);
    while (!stream->accesses.empty() && stream->accesses.front().ticket <= ticket) {
      stream->accesses.pop_front();
    }
  }
  std::erase_if(TheRuntime().streams, [](const Stream* stream) {
    return stream->destroyed && stream->seen == stream->issued;
  });
}

Clock DeviceClock(int device) {
  Clock clock;
  for (const Stream* stream : TheRuntime().streams) {
    if (stream->device == device) Merge(clock, stream->clock);
  }
  return clock;
}

const PastAccess* FindConflict(const Access& access, const Clock& clock) {
  const Allocation* const memory = FindAllocation(access.data, access.bytes);
  if (memory == nullptr) return nullptr;
  const auto begin = reinterpret_cast<uintptr_t>(access.data);
  const uintptr_t end = begin + access.bytes;
  for (Stream* stream : TheRuntime().streams) {
    if (!memory->pinned && stream->device != memory->device) continue;
    const auto entry = clock.find(stream);
    const Ticket ordered = entry == clock.end() ? 0 : entry->second;
    for (auto past = stream->accesses.rbegin();
         past != stream->accesses.rend() && past->ticket > ordered; ++past) {
      if (past->begin < end && begin < past->end && (past->writes || access.writes)) return &*past;
    }
  }
  return nullptr;
}

}  // namespace pipeshard::standin
