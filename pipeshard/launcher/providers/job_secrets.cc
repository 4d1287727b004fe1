#include "pipeshard/launcher/providers/job_secrets.h"

#include <cstdlib>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "pipeshard/base/status.h"
#include "pipeshard/rpc/authority.h"

namespace pipeshard {
namespace {

constexpr const char* kJobVariable = "PIPESHARD_JOB_SECRETS";

}  // namespace

std::map<std::string, std::string> VariablesOf(const Secrets& secrets) {
  std::vector<std::string> fields = {secrets.token_digest};
  if (secrets.is_automatic)
    fields.insert(fields.end(), {secrets.authority, secrets.certificate, secrets.key});
  return {{kTokenVariable, secrets.token}, {kJobVariable, JoinFields(fields)}};
}

absl::StatusOr<Secrets> CompleteWorkerSecrets(Secrets own) {
  const char* line = std::getenv(kJobVariable);
  if (line == nullptr) return WithTokenTls(std::move(own));
  const std::vector<std::string> fields = SplitFields(line);
  if (fields.size() != 1 && fields.size() != 4)
    return InvalidArgument("$", kJobVariable, " is malformed");
  own.token_digest = fields[0];
  if (fields.size() == 1) return own;
  own.authority = fields[1];
  own.certificate = fields[2];
  own.key = fields[3];
  own.is_automatic = true;
  return own;
}

std::string JoinFields(const std::vector<std::string>& fields) {
  return absl::StrJoin(fields, "\t", [](std::string* line, const std::string& field) {
    *line += absl::CEscape(field);
  });
}

std::vector<std::string> SplitFields(const std::string& line) {
  std::vector<std::string> fields;
  for (const absl::string_view field : absl::StrSplit(line, '\t')) {
    if (!absl::CUnescape(field, &fields.emplace_back())) return {};
  }
  return fields;
}

}  // namespace pipeshard
