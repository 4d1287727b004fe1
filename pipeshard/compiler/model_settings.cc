#include "pipeshard/compiler/model_settings.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "pipeshard/base/status.h"

namespace pipeshard {

absl::Status ModelSettings::Parse(absl::string_view text) const {
  std::set<absl::string_view> seen;
  for (absl::string_view entry : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    const std::pair<absl::string_view, absl::string_view> pair =
        absl::StrSplit(entry, absl::MaxSplits('=', 1));
    const absl::string_view key = absl::StripAsciiWhitespace(pair.first);
    const auto setting = std::ranges::find(settings_, key, &Setting::key);
    if (setting == settings_.end()) {
      std::string keys;
      for (const Setting& known : settings_)
        absl::StrAppend(&keys,
                        keys.empty()                  ? ""
                        : &known == &settings_.back() ? " and "
                                                      : ", ",
                        known.key);
      return InvalidArgument(model_, ": '", key, "' is not one of ", keys);
    }
    if (!seen.insert(key).second) return InvalidArgument(model_, ": ", key, " is given twice");
    if (!absl::SimpleAtoi(pair.second, setting->value)) return OutOfRange(*setting, pair.second);
  }
  return absl::OkStatus();
}

absl::Status ModelSettings::CheckRanges() const {
  for (const Setting& setting : settings_) {
    if (*setting.value < setting.lowest || *setting.value > setting.highest)
      return OutOfRange(setting, absl::StrCat(*setting.value));
  }
  return absl::OkStatus();
}

std::map<std::string, std::string> ModelSettings::Facts() const {
  std::map<std::string, std::string> facts;
  for (const Setting& setting : settings_)
    facts[absl::StrCat("the model's '", setting.key, "'")] = absl::StrCat(*setting.value);
  return facts;
}

absl::Status ModelSettings::OutOfRange(const Setting& setting, absl::string_view given) const {
  return InvalidArgument(model_, ": ", setting.key, " must be a whole number from ", setting.lowest,
                         " to ", setting.highest, ", not '", given, "'");
}

}  // namespace pipeshard
