#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "pipeshard/launcher/control/worker_client.h"

namespace pipeshard {

// Calls to workers that succeed or fail together, such as those of one step. A series owns its
// task-done records, so it neither sees nor disturbs another one. One thread uses a series.
class TaskSeries {
 public:
  // `client` must outlive the series.
  TaskSeries(WorkerClient& client, std::string name, const WaitLimits& limits);
  TaskSeries(const TaskSeries&) = delete;
  TaskSeries& operator=(const TaskSeries&) = delete;
  // Cancels what is still open.
  ~TaskSeries();

  // Sends a call at once. The response is filled when Wait succeeds, and lives with the series.
  template <typename Request, typename Response>
  const Response& Send(int host, std::string task, Method<Request, Response> method,
                       const Request& request) {
    return Start(tasks_.emplace_back(Record{host, std::move(task)}), method, request, name_);
  }
  // The same, for a task that needs no other name in a report than its method's.
  template <typename Request, typename Response>
  const Response& Send(int host, Method<Request, Response> method, const Request& request) {
    return Send(host, method.name, method, request);
  }

  // Waits for all tasks, for as long as one ends or a device moves within each timeout. The first
  // error cancels the rest. It is reported with its cause and the state of every task.
  absl::Status Wait();
  // Waits for up to `time`, whatever fails meanwhile, and cancels what is still open. The responses
  // of the tasks that have succeeded are then filled, and the others empty. Returns the hosts that
  // gave a task no answer.
  std::vector<int> EndWithin(std::chrono::milliseconds time);

 private:
  struct Record {
    int host = 0;
    std::string name;
    std::unique_ptr<WorkerClient::Message> response;
    WorkerClient::Canceller cancel;
    bool open = false;
    absl::Status status;
  };
  // Asks one host how far its devices have come.
  struct Probe {
    Record record;
    int64_t operations = 0;
    std::string file_call;
  };
  using Lock = std::unique_lock<std::mutex>;

  template <typename Request, typename Response>
  const Response& Start(Record& record, Method<Request, Response> method, const Request& request,
                        const std::string& series) {
    auto owned = std::make_unique<Response>();
    Response& response = *owned;
    record.response = std::move(owned);
    record.cancel = client_.Start(record.host, method, request, response, Open(record), series);
    return response;
  }
  // Marks the record as open, and returns what closes it.
  WorkerClient::OnEnd Open(Record& record);

  // These need the mutex.
  absl::Status Watch(Lock& lock);
  void RenewProbes();
  int64_t progress() const;  // Of the tasks and the devices.
  absl::Status TimeoutError() const;
  absl::Status FindRootCause(Lock& lock);
  absl::Status TaskError(const Record& record) const;
  absl::Status WorkerError(bool only_if_ended) const;
  std::string DescribeTasks() const;
  void CancelAll(Lock& lock);
  int64_t OpenTasks() const;

  WorkerClient& client_;
  const std::string name_;
  const WaitLimits limits_;

  std::mutex mutex_;  // Guards each record's `open` and `status`, and `failures_`.
  std::condition_variable call_ended_;
  std::deque<Record> tasks_;
  std::vector<Probe> probes_;            // By host.
  std::vector<const Record*> failures_;  // In the order of their arrival.
};

}  // namespace pipeshard
