#include "pipeshard/cli/suggestion.h"

#include <algorithm>

#include "absl/strings/ascii.h"

namespace pipeshard::cli {
namespace {

constexpr size_t kLettersPerSlip = 3;
constexpr size_t kMostSlips = 2;

// Word processors turn "--" into a dash of their own, which goes too.
std::string LettersAndDigitsOf(std::string name) {
  std::erase_if(name, [](char each) { return !absl::ascii_isalnum(each); });
  return absl::AsciiStrToLower(name);
}

// How many letters are missing, extra, wrong or swapped with their neighbours.
size_t CountSlips(const std::string& typed, const std::string& name) {
  std::vector slips(typed.size() + 1, std::vector<size_t>(name.size() + 1));
  for (size_t i = 0; i <= typed.size(); ++i) {
    for (size_t j = 0; j <= name.size(); ++j) {
      if (i == 0 || j == 0) {
        slips[i][j] = i + j;
        continue;
      }
      slips[i][j] = std::min({slips[i - 1][j] + 1, slips[i][j - 1] + 1,
                              slips[i - 1][j - 1] + (typed[i - 1] == name[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && typed[i - 1] == name[j - 2] && typed[i - 2] == name[j - 1]) {
        slips[i][j] = std::min(slips[i][j], slips[i - 2][j - 2] + 1);
      }
    }
  }
  return slips.back().back();
}

// Such as "optim" for "optimizer", or "batchsize" for "batch", counts as the farthest that is near.
size_t DistanceBetween(const std::string& typed, const std::string& name) {
  const size_t shorter = std::min(typed.size(), name.size());
  const size_t longer = std::max(typed.size(), name.size());
  const size_t allowed = std::min(kMostSlips, longer / kLettersPerSlip);
  if (longer - shorter <= allowed) {
    if (const size_t slips = CountSlips(typed, name); slips <= allowed) return slips;
  }
  const bool begins_alike =
      shorter >= kLettersPerSlip && (typed.starts_with(name) || name.starts_with(typed));
  return begins_alike ? kMostSlips + 1 : std::string::npos;
}

}  // namespace

std::optional<std::string> NearestName(const std::string& typed,
                                       const std::vector<std::string>& names) {
  const std::string letters = LettersAndDigitsOf(typed);
  std::optional<std::string> nearest;
  size_t least = std::string::npos;
  for (const std::string& name : names) {
    const size_t distance = DistanceBetween(letters, LettersAndDigitsOf(name));
    if (distance >= least) continue;
    least = distance;
    nearest = name;
  }
  return nearest;
}

}  // namespace pipeshard::cli
