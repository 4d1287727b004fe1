#include "pipeshard/rpc/version.h"

namespace pipeshard {

std::string ReleaseVersion() { return PIPESHARD_VERSION; }

}  // namespace pipeshard
