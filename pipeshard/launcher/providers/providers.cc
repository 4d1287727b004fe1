#include "pipeshard/launcher/providers/providers.h"

#include <filesystem>
#include <utility>

#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"
#include "pipeshard/launcher/process/worker_program.h"
#include "pipeshard/launcher/providers/local_workers.h"
#include "pipeshard/launcher/providers/remote_workers.h"
#include "pipeshard/rpc/authority.h"

namespace pipeshard {
namespace {

// Workers read the files of TLS themselves, so that no key crosses the network. A link to one may
// lead elsewhere on each host.
std::vector<std::string> FlagsOfStartedWorkers(const LaunchOptions& options) {
  std::vector<std::string> flags;
  const Credentials& tls = options.credentials;
  for (const auto& [flag, path] :
       {std::pair("--tls-ca=", tls.authority_file), std::pair("--tls-cert=", tls.certificate_file),
        std::pair("--tls-key=", tls.key_file)}) {
    std::error_code ignored;
    if (!path.empty()) flags.push_back(flag + std::filesystem::absolute(path, ignored).string());
  }
  const std::string& folder = options.checkpoints.folder;
  if (!folder.empty()) flags.push_back("--folder=" + ResolvePath(folder));
  return flags;
}

}  // namespace

absl::StatusOr<std::unique_ptr<WorkerProvider>> CreateProvider(const LaunchOptions& options) {
  ASSIGN_OR_RETURN(Secrets secrets, LoadSecrets(options.credentials));
  if (const auto* daemons = std::get_if<Daemons>(&options.workers)) {
    ASSIGN_OR_RETURN(secrets, WithTokenTls(std::move(secrets)));
    return CreateDaemonProvider(*daemons, std::move(secrets));
  }
  WorkerSetup setup = {std::move(secrets), FlagsOfStartedWorkers(options)};
  const std::string program = WorkerProgram(options.worker_program);
  if (const auto* hosts = std::get_if<SshHosts>(&options.workers)) {
    ASSIGN_OR_RETURN(auto source, CreateSshSource(*hosts, program));
    return CreateRemoteProvider(std::move(source), std::move(setup), hosts->interface);
  }
  if (const auto* nodes = std::get_if<SlurmNodes>(&options.workers)) {
    ASSIGN_OR_RETURN(auto source, CreateSlurmSource(*nodes, program));
    return CreateRemoteProvider(std::move(source), std::move(setup), nodes->interface);
  }
  return std::make_unique<LocalWorkerProvider>(program, std::move(setup));
}

}  // namespace pipeshard
