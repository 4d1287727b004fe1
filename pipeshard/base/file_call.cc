#include "pipeshard/base/file_call.h"

#include <mutex>
#include <vector>

#include "absl/strings/str_cat.h"

namespace pipeshard {
namespace {

std::mutex mutex;
int64_t calls_started = 0;
std::vector<const FileCall*> open_calls;  // Oldest first.

}  // namespace

FileCall::FileCall(absl::string_view action, absl::string_view path)
    : action_(action), path_(path) {
  const std::lock_guard lock(mutex);
  number_ = ++calls_started;
  open_calls.push_back(this);
}

FileCall::~FileCall() {
  const std::lock_guard lock(mutex);
  std::erase(open_calls, this);
}

std::optional<FileCall::Sighting> FileCall::Oldest() {
  const std::lock_guard lock(mutex);
  if (open_calls.empty()) return std::nullopt;
  const FileCall& call = *open_calls.front();
  return Sighting{call.number_, absl::StrCat(call.action_, " ", call.path_)};
}

}  // namespace pipeshard
