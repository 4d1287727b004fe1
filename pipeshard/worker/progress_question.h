#pragma once

#include <memory>

#include "pipeshard/proto/worker.grpc.pb.h"

namespace pipeshard {

// An open call that asks another worker for its progress.
struct ProgressQuestion {
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientAsyncResponseReader<proto::Progress>> call;
  proto::Progress answer;
  grpc::Status status;
};

}  // namespace pipeshard
