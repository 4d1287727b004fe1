#include "pipeshard/plan/explain/words.h"

#include <array>
#include <bit>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "pipeshard/base/shape.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/explain/facts.h"

namespace pipeshard::explain {
namespace {

bool IsContinuation(char byte) { return (byte & 0xc0) == 0x80; }

bool IsShown(uint32_t code) {
  const auto within = [code](uint32_t first, uint32_t last) {
    return code >= first && code <= last;
  };
  const bool controls = code < 0x20 || within(0x7f, 0x9f);
  const bool reorders =
      code == 0x61c || within(0x200e, 0x200f) || within(0x2028, 0x202e) || within(0x2066, 0x2069);
  return !controls && !reorders && !within(0xd800, 0xdfff) && code <= 0x10ffff;
}

// The bytes of the character that `text` starts with, or 0 if it is malformed or must be escaped.
size_t ShownLength(absl::string_view text) {
  constexpr std::array<uint32_t, 5> kLowestCode = {0, 0, 0x80, 0x800, 0x10000};  // By length.
  const auto lead = static_cast<unsigned char>(text[0]);
  const size_t length = std::countl_one(lead);
  if (length == 0) return IsShown(lead) ? 1 : 0;
  if (length == 1 || length >= kLowestCode.size() || length > text.size()) return 0;
  uint32_t code = lead & (0x7fU >> length);
  for (char byte : text.substr(1, length - 1)) {
    if (!IsContinuation(byte)) return 0;
    code = code << 6 | (byte & 0x3f);
  }
  return code >= kLowestCode[length] && IsShown(code) ? length : 0;
}

}  // namespace

std::string Printable(absl::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const size_t length = ShownLength(text);
    if (length == 0) absl::StrAppendFormat(&shown, "\\x%02x", static_cast<unsigned char>(text[0]));
    absl::StrAppend(&shown, text.substr(0, length));
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return shown;
}

std::string Shortened(absl::string_view name) {
  constexpr size_t kLongest = 64;
  constexpr size_t kKept = 30;  // At each end.
  if (name.size() <= kLongest) return std::string(name);
  size_t head = kKept;
  size_t tail = name.size() - kKept;
  while (head > 0 && IsContinuation(name[head])) --head;
  while (tail < name.size() && IsContinuation(name[tail])) ++tail;
  return absl::StrCat(name.substr(0, head), "...", name.substr(tail));
}

std::string ModuleName(absl::string_view name) {
  if (!absl::ConsumeSuffix(&name, ".weight")) absl::ConsumeSuffix(&name, ".bias");
  const size_t slash = name.find('/');
  return Shortened(slash == 0 ? name : name.substr(0, slash));
}

std::string NumberList(const std::vector<int>& numbers) {
  constexpr size_t kMostRuns = 4;
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    runs.push_back(first == last ? absl::StrCat(numbers[first])
                                 : absl::StrCat(numbers[first], "-", numbers[last]));
  }
  if (runs.size() > kMostRuns) runs = {runs[0], runs[1], "... " + runs.back()};
  return absl::StrJoin(runs, ", ");
}

std::string Numbered(absl::string_view noun, const std::vector<int>& numbers,
                     absl::string_view suffix) {
  return absl::StrCat(noun, numbers.size() == 1 ? "" : suffix, " ", NumberList(numbers));
}

std::vector<int> DevicesOf(const proto::Mesh& mesh) {
  return {mesh.devices().begin(), mesh.devices().end()};
}

std::string ShapeText(const proto::Mesh& mesh) { return absl::StrJoin(mesh.shape(), "x"); }

std::string Percent(double part, double whole) {
  return absl::StrFormat("%.0f%%", whole > 0 && part > 0 ? 100 * part / whole : 0);
}

std::string StepTime(double seconds) {
  if (seconds >= 1000) return FormatSeconds(seconds);
  if (seconds >= 1) return absl::StrFormat("%#.4g s", seconds);
  if (seconds >= 1e-3) return absl::StrFormat("%#.4g ms", seconds * 1e3);
  return absl::StrFormat("%.1f us", seconds * 1e6);
}

std::string DeviceKinds(const Cluster& cluster) {
  std::set<std::string> kinds;
  for (int host = 0; host < std::ssize(cluster.devices_per_host); ++host) {
    kinds.insert(cluster.DeviceOf(host).kind);
  }
  return absl::StrJoin(kinds, " and ") + " devices";
}

std::string LayoutPhrase(const proto::Plan& plan) {
  const size_t idle = IdleDevices(plan).size();
  return absl::StrCat(
      Plural(plan.stages_size(), "stage"), " on ", Plural(CountDevices(plan), "device"), " of ",
      Plural(plan.devices_per_host_size(), "host"),
      idle > 0 ? absl::StrCat(" (", idle, " idle)") : "", ", batch ", plan.batch(), " as ",
      Plural(plan.microbatches(), "microbatch", "es"), ", ", plan.schedule());
}

std::string WorkPhrase(const proto::Plan& plan) {
  const bool trains = Trains(plan);
  int64_t tensors = 0;
  int64_t counted = 0;
  int64_t elements = 0;
  for (const proto::State& state : plan.state()) {
    tensors += IsWeight(state) ? 1 : 0;
    if (trains ? state.kind() != proto::State::TRAINED_WEIGHT : !IsWeight(state)) continue;
    ++counted;
    elements += NumElements(state.shape());
  }
  if (!trains) {
    return absl::StrCat("inference with ", Plural(tensors, "weight tensor"), " (",
                        FormatCount(elements), " values), ", plan.precision());
  }
  return absl::StrCat(counted, " of ", tensors, " weight tensors train (", FormatCount(elements),
                      " values), ", plan.loss(), ", ", plan.optimizer(), ", ", plan.precision());
}

std::string WithoutNumbers(const std::string& name) {
  std::string pattern;
  for (size_t i = 0; i < name.size(); ++i) {
    if (!absl::ascii_isdigit(name[i])) {
      pattern += name[i];
    } else if (i == 0 || !absl::ascii_isdigit(name[i - 1])) {
      pattern += '*';
    }
  }
  return pattern;
}

}  // namespace pipeshard::explain
