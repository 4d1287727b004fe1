#include "pipeshard/runtime/cuda/host.h"

#include <utility>

namespace pipeshard::cuda {

CommunicatorKeys Host::keys() const {
  const std::lock_guard lock(mutex_);
  return keys_;
}

void Host::AddKey(int communicator, std::string key) {
  const std::lock_guard lock(mutex_);
  keys_[communicator] = std::move(key);
}

void Host::AddNcclUser() {
  const std::lock_guard lock(mutex_);
  ++nccl_users_;
}

void Host::Release(std::unique_ptr<Holdings> holdings, bool used_nccl) {
  std::vector<std::unique_ptr<Holdings>> freed;  // After the lock is given up.
  const std::lock_guard lock(mutex_);
  kept_.push_back(std::move(holdings));
  if (used_nccl) --nccl_users_;
  if (nccl_users_ == 0) freed.swap(kept_);
}

}  // namespace pipeshard::cuda
