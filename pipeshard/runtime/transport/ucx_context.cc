#include "pipeshard/runtime/transport/ucx_context.h"

#include <ucm/api/ucm.h>
#include <ucs/config/global_opts.h>
#include <ucs/debug/debug.h>

#include <cstdlib>
#include <map>
#include <string>

#include "absl/strings/strip.h"
#include "pipeshard/base/status.h"
#include "pipeshard/runtime/transport/address.h"

namespace pipeshard {
namespace {

// Few system calls on a socket; and in shared memory, a ring of 64 that stays in the cache.
constexpr size_t kSocketPacketBytes = size_t{256} << 10;
constexpr size_t kSharedMemoryPacketBytes = size_t{32} << 10;
constexpr size_t kHeaderRoom = 256;

// Merely loading UCX takes over SIGHUP and the signals of a crash. This gives them back before the
// program starts, and keeps UCX from patching malloc and mmap and from logging to standard output.
[[gnu::constructor(101)]] void KeepUcxToItself() {
  if (std::getenv("UCX_LOG_LEVEL") == nullptr) {
    ucs_global_opts.log_component.log_level = UCS_LOG_LEVEL_FATAL;
  }
  ucm_global_opts.enable_events = 0;
  for (unsigned i = 0; i < ucs_global_opts.error_signals.count; ++i) {
    ucs_debug_disable_signal(ucs_global_opts.error_signals.signals[i]);
  }
  ucs_debug_disable_signal(static_cast<int>(ucs_global_opts.debug_signo));
}

// By the names of UCX's environment variables.
std::map<std::string, std::string> Settings(TransportKind kind, bool is_local) {
  std::map<std::string, std::string> settings = {
      {"TCP_RX_SEG_SIZE", absl::StrCat(kSocketPacketBytes + kHeaderRoom)},
      {"TCP_CONN_NB", "y"},
      {"MM_SEG_SIZE", absl::StrCat(kSharedMemoryPacketBytes + kHeaderRoom)},
      {"MM_RX_BUFS_GROW", "128"},
      // Without this, UCX would not use shared memory for a peer whose loss must be reported.
      {"MM_ERROR_HANDLING", "y"},
      {"KEEPALIVE_INTERVAL", "1s"},
      // A second rail would let packets overtake each other.
      {"MAX_EAGER_RAILS", "1"},
  };
  if (is_local) {
    settings["NET_DEVICES"] = "lo";
    // System V segments need no room in /dev/shm, which is small in a container.
    settings["TLS"] = "sysv,tcp";
  }
  if (kind == TransportKind::kTcp) settings["TLS"] = "tcp";
  return settings;
}

}  // namespace

absl::StatusOr<UcxContext> UcxContext::Create(const NetworkOptions& options) {
  const bool is_local = IsLoopback(HostOf(options.address));
  ucp_config_t* read = nullptr;
  RETURN_IF_ERROR(FromUcx("cannot read UCX's settings", ucp_config_read(nullptr, nullptr, &read)));
  const std::unique_ptr<ucp_config_t, decltype(&ucp_config_release)> config(read,
                                                                            &ucp_config_release);
  for (const auto& [name, value] : Settings(options.kind, is_local)) {
    RETURN_IF_ERROR(FromUcx(name, ucp_config_modify(config.get(), name.c_str(), value.c_str())));
    // UCX 1.13 heeds these only without their prefix, and 1.22 refuses them so.
    if (absl::string_view bare = name; absl::ConsumePrefix(&bare, "TCP_")) {
      ucp_config_modify(config.get(), std::string(bare).c_str(), value.c_str());
    }
  }
  const ucp_params_t parameters = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                   .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP};
  ucp_context_h handle = nullptr;
  RETURN_IF_ERROR(FromUcx("cannot start UCX", ucp_init(&parameters, config.get(), &handle)));
  UcxContext context;
  context.handle.reset(handle);
  context.shares_memory = is_local && options.kind == TransportKind::kAutomatic;
  context.packet_bytes = context.shares_memory ? kSharedMemoryPacketBytes : kSocketPacketBytes;
  return context;
}

absl::Status FromUcx(absl::string_view what, ucs_status_t status) {
  if (status == UCS_OK) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat(what, ": ", ucs_status_string(status)));
}

}  // namespace pipeshard
