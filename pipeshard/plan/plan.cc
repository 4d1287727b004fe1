#include "pipeshard/plan/plan.h"

#include <array>
#include <cstring>
#include <filesystem>
#include <limits>

#include "absl/strings/match.h"
#include "pipeshard/base/file.h"
#include "pipeshard/base/file_magic.h"
#include "pipeshard/base/status.h"
#include "pipeshard/plan/query/plan_access.h"
#include "pipeshard/plan/upgrade.h"
#include "pipeshard/plan/verify/verify.h"

namespace pipeshard {
namespace {

struct Header {
  std::array<char, kPlanMagic.size()> magic;
  uint64_t version;
  uint64_t fingerprint;
};

absl::StatusOr<proto::Plan> ParseMessage(absl::string_view bytes) {
  if (bytes.size() < sizeof(Header) || !absl::StartsWith(bytes, kPlanMagic)) {
    return InvalidArgument("not a plan; `pipeshard compile` makes one from a model");
  }
  Header header = {};
  std::memcpy(&header, bytes.data(), sizeof(header));
  if (header.version < kOldestPlanFormat || header.version > kPlanFormat) {
    return InvalidArgument("the plan has format version ", header.version,
                           ", and this release reads ", kOldestPlanFormat, " to ", kPlanFormat,
                           "; upgrade Pipeshard or compile the plan again");
  }
  bytes.remove_prefix(sizeof(header));
  proto::Plan message;
  if (bytes.size() > std::numeric_limits<int>::max() || Fingerprint(bytes) != header.fingerprint ||
      !message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    return InvalidArgument("the plan is truncated or damaged; compile it again");
  }
  UpgradePlan(header.version, message);
  return message;
}

std::filesystem::path FolderOf(const std::string& path) {
  return std::filesystem::path(ResolvePath(path)).parent_path();
}

}  // namespace

absl::StatusOr<Plan> PlanAccess::Create(proto::Plan message) {
  RETURN_IF_ERROR(Verify(message));
  return Plan(std::make_shared<const proto::Plan>(std::move(message)));
}

std::string PlanAccess::Serialize(const proto::Plan& message) {
  const std::string body = message.SerializeAsString();
  Header header = {.magic = {}, .version = kPlanFormat, .fingerprint = Fingerprint(body)};
  kPlanMagic.copy(header.magic.data(), kPlanMagic.size());
  return std::string(reinterpret_cast<const char*>(&header), sizeof(header)) + body;
}

absl::StatusOr<Plan> PlanAccess::Parse(absl::string_view bytes) {
  ASSIGN_OR_RETURN(proto::Plan message, ParseMessage(bytes));
  return Create(std::move(message));
}

absl::StatusOr<Plan> Plan::Load(const std::string& path) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  if (file.size() == 0) return InvalidArgument(path, " is empty");
  if (file.size() > std::numeric_limits<int>::max()) {
    return InvalidArgument(path, " is not a plan, which has less than 2 GiB");
  }
  ASSIGN_OR_RETURN(const auto bytes, file.Map());
  ASSIGN_OR_RETURN(proto::Plan message,
                   At(path, ParseMessage({bytes.get(), static_cast<size_t>(file.size())})));
  if (!message.model_path().empty()) {
    message.set_model_path((FolderOf(path) / message.model_path()).lexically_normal());
  }
  return At(path, PlanAccess::Create(std::move(message)));
}

absl::Status Plan::Save(const std::string& path) const {
  if (message_->model_path().empty())
    return WriteFileAtomically(path, PlanAccess::Serialize(*message_));
  proto::Plan message = *message_;
  message.set_model_path(
      std::filesystem::path(message.model_path()).lexically_proximate(FolderOf(path)));
  return WriteFileAtomically(path, PlanAccess::Serialize(message));
}

}  // namespace pipeshard
