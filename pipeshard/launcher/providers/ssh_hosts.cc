// Hosts that ssh reaches.
#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "pipeshard/base/status.h"
#include "pipeshard/launcher/providers/remote_workers.h"
#include "pipeshard/launcher/providers/worker_keeper.h"

namespace pipeshard {
namespace {

struct SshDestination {
  std::string user;
  std::string host;  // An IPv6 address has no brackets.
  std::string port;
};

// An ssh configuration may put the user and the host into a shell's command, as %r and %h.
bool IsPlainName(absl::string_view name, absl::string_view others) {
  return !name.empty() && name[0] != '-' && std::ranges::all_of(name, [&](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(others, c);
  });
}

bool IsSshPort(absl::string_view text) {
  constexpr int kHighest = 65535;
  int port = 0;
  return std::ranges::all_of(text, absl::ascii_isdigit) && absl::SimpleAtoi(text, &port) &&
         port > 0 && port <= kHighest;
}

absl::StatusOr<SshDestination> ParseDestination(const std::string& text) {
  SshDestination parts;
  absl::string_view rest = text;
  bool is_valid = true;
  if (const size_t at = rest.rfind('@'); at != absl::string_view::npos) {
    parts.user = std::string(rest.substr(0, at));
    is_valid &= IsPlainName(parts.user, "._-@");
    rest.remove_prefix(at + 1);
  }
  if (const size_t colon = rest.rfind(':');
      colon != absl::string_view::npos && !absl::EndsWith(rest, "]")) {
    parts.port = std::string(rest.substr(colon + 1));
    is_valid &= IsSshPort(parts.port);
    rest = rest.substr(0, colon);
  }
  const bool is_bracketed = absl::EndsWith(rest, "]") && absl::ConsumePrefix(&rest, "[");
  if (is_bracketed) rest.remove_suffix(1);
  parts.host = std::string(rest);
  if (is_valid && IsPlainName(parts.host, is_bracketed ? ".:%" : "._-")) return parts;
  return InvalidArgument("'", text, "' is not an address for ssh; write [USER@]HOST[:PORT], with ",
                         "names of letters, digits, '.', '_' and '-' that start with no '-'");
}

// One word to sh, csh and fish alike: the latter two act on ! and \ even between single quotes.
std::string QuoteForShell(const std::string& word) {
  return absl::StrCat(
      "'", absl::StrReplaceAll(word, {{"'", R"('\'')"}, {"\\", R"('\\')"}, {"!", R"('\!')"}}), "'");
}

// Of two values for one setting, ssh takes the first.
std::vector<std::string> SshCommand(const SshDestination& destination,
                                    const std::vector<std::string>& options,
                                    const std::string& program) {
  std::vector<std::string> command = {"ssh", "-oBatchMode=yes", "-oRemoteCommand=none"};
  if (!destination.user.empty()) command.push_back("-l" + destination.user);
  if (!destination.port.empty()) command.push_back("-p" + destination.port);
  command.insert(command.end(), options.begin(), options.end());
  command.insert(command.end(),
                 {"-oConnectTimeout=10", "-oServerAliveInterval=5", "-oServerAliveCountMax=3", "-T",
                  "--", destination.host, QuoteForShell(program) + " " + kKeeperCommand});
  return command;
}

class SshSource final : public RemoteHostSource {
 public:
  explicit SshSource(std::vector<RemoteHost> hosts) : hosts_(std::move(hosts)) {}

  const char* tool() const override { return "ssh"; }
  bool signals_whole_jobs() const override { return false; }
  absl::StatusOr<std::vector<RemoteHost>> Obtain(const proto::Plan& /*plan*/,
                                                 const WaitLimits& /*limits*/) override {
    return hosts_;
  }

 private:
  std::vector<RemoteHost> hosts_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RemoteHostSource>> CreateSshSource(const SshHosts& hosts,
                                                                  const std::string& program) {
  RETURN_IF_ERROR(CheckAreOptions("ssh", hosts.options));
  std::vector<RemoteHost> parsed;
  for (const std::string& text : hosts.destinations) {
    ASSIGN_OR_RETURN(const SshDestination destination, ParseDestination(text));
    const std::string& host = destination.host;
    parsed.push_back({.label = text,
                      .name = absl::StrContains(host, ':') ? "[" + host + "]" : host,
                      .command = SshCommand(destination, hosts.options,
                                            hosts.program.empty() ? program : hosts.program)});
  }
  return std::make_unique<SshSource>(std::move(parsed));
}

}  // namespace pipeshard
