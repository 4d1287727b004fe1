// How UCX is set up. It includes UCX, so only source files include it.
#pragma once

#include <ucp/api/ucp.h>

#include <cstddef>
#include <memory>

#include "pipeshard/runtime/transport/network.h"

namespace pipeshard {

struct UcxContext {
  static absl::StatusOr<UcxContext> Create(const NetworkOptions& options);

  std::unique_ptr<ucp_context, decltype(&ucp_cleanup)> handle = {nullptr, &ucp_cleanup};
  bool shares_memory = false;
  size_t packet_bytes = 0;
};

// "WHAT: UCX's reason", unless `status` is UCS_OK.
absl::Status FromUcx(absl::string_view what, ucs_status_t status);

}  // namespace pipeshard
