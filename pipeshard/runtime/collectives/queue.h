#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "absl/status/status.h"

namespace pipeshard::collectives::internal {

class Group;
struct Prepared;

// The state behind a Work.
struct Ticket {
  bool issued = true;  // False while its coalescing scope is open.
  bool finished = false;
  absl::Status status;
  int source = 0;  // Of a letter that was received.

  static std::shared_ptr<Ticket> Failed(absl::Status error) {
    return std::make_shared<Ticket>(Ticket{.finished = true, .status = std::move(error)});
  }
};

// The state behind a Stream.
struct Queue {
  // At most one of the first three is set.
  struct Entry {
    std::shared_ptr<Prepared> batch;
    std::function<void()> function;
    std::shared_ptr<Ticket> awaited;
    std::shared_ptr<Ticket> ticket;  // If set, it finishes with the entry.
  };

  void Pop() {
    if (Ticket* const ticket = entries.front().ticket.get()) {
      ticket->finished = true;
      ticket->status = error;
    }
    entries.pop_front();
  }

  void Fail(const absl::Status& status) {
    error.Update(status);
    while (!entries.empty()) Pop();
  }

  Group* group = nullptr;  // The communicator whose operations it runs, if any.
  std::deque<Entry> entries;
  absl::Status error;
};

}  // namespace pipeshard::collectives::internal
