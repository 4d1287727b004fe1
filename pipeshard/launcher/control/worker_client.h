// A job's calls to its workers.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "pipeshard/launcher/providers/worker_provider.h"
#include "pipeshard/proto/worker.pb.h"
#include "pipeshard/rpc/worker_methods.h"

namespace pipeshard {

// A channel to each worker of a lease, and one thread that completes their calls. A worker that
// stops answering fails its calls within seven seconds. Thread-safe.
class WorkerClient {
 public:
  using Message = google::protobuf::MessageLite;
  // Ends a call early. It does not wait, and does nothing to a call that has ended.
  using Canceller = std::function<void()>;
  using OnEnd = std::function<void(absl::Status)>;

  WorkerClient(std::unique_ptr<WorkerLease> lease, Attempt attempt);
  // Every call must have ended.
  ~WorkerClient();

  const WorkerLease& lease() const { return *lease_; }
  int hosts() const { return static_cast<int>(endpoints_.size()); }

  // Copies the request. `on_end` runs exactly once, on the client's thread, and `response` must
  // live until then. `series` is for `pipeshard status`, and may be empty.
  template <typename Request, typename Response>
  Canceller Start(int host, Method<Request, Response> method, const Request& request,
                  Response& response, OnEnd&& on_end, const std::string& series) {
    return StartCall(host, method.path(), request, response, std::move(on_end), series);
  }

 private:
  struct Channels;

  Canceller StartCall(int host, const std::string& path, const Message& request, Message& response,
                      OnEnd on_end, const std::string& series);

  std::unique_ptr<WorkerLease> lease_;
  Attempt attempt_;
  std::vector<Endpoint> endpoints_;
  std::unique_ptr<Channels> channels_;
};

}  // namespace pipeshard
