#include "pipeshard/runtime/cpu/task.h"

#include <algorithm>

#include "pipeshard/base/status.h"
#include "pipeshard/runtime/cpu/kernels/common/kernel.h"

namespace pipeshard {
namespace {

using Kernels = std::vector<std::unique_ptr<CpuKernel>>;

class TaskOperation final : public CpuOperation {
 public:
  TaskOperation(std::shared_ptr<const Kernels> kernels, TaskArguments arguments)
      : kernels_(std::move(kernels)), arguments_(std::move(arguments)) {}

  absl::StatusOr<Step> Advance() override {
    if (kernels_->empty()) return Step::kFinished;
    RETURN_IF_ERROR((*kernels_)[next_]->Run({.slots = arguments_.slots,
                                             .scratch = arguments_.scratch,
                                             .first_row = arguments_.first_row}));
    next_ = (next_ + 1) % kernels_->size();
    return next_ == 0 ? Step::kFinished : Step::kMoved;
  }

  bool computes() const override { return true; }
  std::string MissingRanks() const override { return ""; }

 private:
  const std::shared_ptr<const Kernels> kernels_;
  const TaskArguments arguments_;
  size_t next_ = 0;
};

}  // namespace

struct TaskCache::Entry {
  std::once_flag prepared;
  Kernels kernels;
};

TaskCache::TaskCache() = default;
TaskCache::~TaskCache() = default;

std::unique_ptr<CpuOperation> TaskCache::Prepare(KernelRun kernels, TaskArguments arguments) {
  const bool has_tiles = std::ranges::any_of(
      kernels, [](const proto::Kernel* kernel) { return TilesOf(*kernel) != nullptr; });
  const MeshPlace place = has_tiles ? arguments.place : MeshPlace();
  std::unique_lock lock(mutex_);
  std::shared_ptr<Entry>& known = entries_[{kernels.data(), place}];
  if (known == nullptr) known = std::make_shared<Entry>();
  const std::shared_ptr<Entry> entry = known;
  lock.unlock();
  std::call_once(entry->prepared, [&] {
    for (const proto::Kernel* kernel : kernels) {
      entry->kernels.push_back(PrepareCpuKernel(*kernel, place));
    }
  });
  return std::make_unique<TaskOperation>(std::shared_ptr<const Kernels>(entry, &entry->kernels),
                                         std::move(arguments));
}

void TaskCache::ForgetUnused() {
  const std::lock_guard lock(mutex_);
  std::erase_if(entries_, [](const auto& entry) { return entry.second.use_count() == 1; });
}

}  // namespace pipeshard
