#pragma once

#include <optional>
#include <string>
#include <vector>

namespace pipeshard::cli {

// The name that `typed` most likely stands for, if any is near. Case, dashes and underscores do not
// count. Of names that are equally near, the first wins.
std::optional<std::string> NearestName(const std::string& typed,
                                       const std::vector<std::string>& names);

}  // namespace pipeshard::cli
