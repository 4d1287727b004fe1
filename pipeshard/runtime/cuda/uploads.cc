#include "pipeshard/runtime/cuda/uploads.h"

#include <utility>

#include "pipeshard/base/status.h"

namespace pipeshard::cuda {

class Uploads::Lease final : public Upload {
 public:
  Lease(Room& room, Copier& copier) : room_(room), copier_(copier), next_(room.data) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  // A run has waited for the copies, unless it failed, and then no other follows.
  ~Lease() override { room_.is_taken = false; }

  absl::Status CopyNext(int64_t bytes, std::byte* target) override {
    return copier_.Within(std::exchange(next_, next_ + bytes), target, bytes);
  }

 private:
  Room& room_;
  Copier& copier_;
  const std::byte* next_;
};

absl::StatusOr<std::unique_ptr<Uploads>> Uploads::Create(Resources& resources, Copier& to_buffers,
                                                         int64_t bytes) {
  std::unique_ptr<Uploads> uploads(new Uploads(to_buffers, bytes));
  ASSIGN_OR_RETURN(uploads->from_host_, Copier::Create(resources, bytes));
  for (Room& room : uploads->rooms_) {
    ASSIGN_OR_RETURN(room.data, resources.AllocateOnDevice(bytes));
  }
  return uploads;
}

absl::StatusOr<std::unique_ptr<Upload>> Uploads::Begin(absl::Span<const std::byte> host) {
  for (Room& room : rooms_) {
    if (std::ssize(host) > bytes_ || room.is_taken.exchange(true)) continue;
    auto lease = std::make_unique<Lease>(room, to_buffers_);
    RETURN_IF_ERROR(from_host_->In(host, room.data));
    RETURN_IF_ERROR(from_host_->Flush());
    return lease;
  }
  return nullptr;
}

}  // namespace pipeshard::cuda
