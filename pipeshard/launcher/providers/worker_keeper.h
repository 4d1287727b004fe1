// The keeper, `pipeshard keep-worker`, is what ssh and srun start on a host. It starts the worker
// there, and kills it, even a frozen one, once the launcher is gone. Its first line of input is its
// orders, so no user's text passes through a command line or a remote shell.
//
// srun does not encrypt its streams, so they carry no secret. The keeper makes a key and reports
// the public half, and its next line of input is the certificate.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace pipeshard {

inline constexpr const char* kKeeperCommand = "keep-worker";

// The keys of its reports.
inline constexpr const char* kPublicKeyReport =
    "public-key";  // By JoinFields, as the certificate is.
inline constexpr const char* kListeningReport = "listening";  // HOST:PORT.
inline constexpr const char* kSignalledReport = "signalled";  // It was told to end, as by Slurm.
inline constexpr const char* kEndedReport = "ended";          // "exited with status 3".

struct KeeperOrders {
  std::string token_digest;
  std::string authority;  // Its certificate. Empty if the flags name files for TLS.
  // What the worker listens on. Without either, it is where the ssh connection arrived.
  std::string ip;
  std::string interface;
  std::vector<std::string> flags;  // Others for `pipeshard worker`.
};

// One line, without its end.
std::string EncodeOrders(const KeeperOrders& orders);

// Runs `program worker`. Returns when that ends, or standard input ends or stays silent for 15 s.
// SIGTERM and SIGUSR1 make the worker drain. No other thread may have been started.
absl::Status KeepWorker(const std::string& program);

}  // namespace pipeshard
