// The sizes of a built-in model, as in "layers=48,hidden=8192".
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace pipeshard {

// Those of one configuration, which must outlive them.
class ModelSettings {
 public:
  struct Setting {
    absl::string_view key;
    int64_t* value;
    int64_t highest;
    int64_t lowest = 1;
  };

  ModelSettings(const char* model, std::vector<Setting> settings)
      : model_(model), settings_(std::move(settings)) {}

  // A key that is left out keeps its value.
  absl::Status Parse(absl::string_view text) const;
  absl::Status CheckRanges() const;
  // What tells the model from another with the same weights.
  std::map<std::string, std::string> Facts() const;

 private:
  absl::Status OutOfRange(const Setting& setting, absl::string_view given) const;

  const char* model_;
  std::vector<Setting> settings_;
};

}  // namespace pipeshard
