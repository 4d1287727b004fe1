#include "pipeshard/cli/common/progress.h"

#include <cmath>
#include <string>

#include "absl/strings/str_format.h"
#include "pipeshard/base/numeric.h"
#include "pipeshard/base/units.h"
#include "pipeshard/cli/common/console.h"

namespace pipeshard::cli {
namespace {

constexpr double kBarSeconds = 0.1;
constexpr double kLineSeconds = 5;
constexpr int kBarCells = 24;

// "1:05", or "2:01:05".
std::string FormatClock(double seconds) {
  const int64_t whole = SaturateToInt64(std::ceil(seconds));
  if (whole < 3600) return absl::StrFormat("%d:%02d", whole / 60, whole % 60);
  return absl::StrFormat("%d:%02d:%02d", whole / 3600, whole / 60 % 60, whole % 60);
}

std::string Bar(double fraction) {
  const auto filled = static_cast<size_t>(fraction * kBarCells);
  return absl::StrFormat("[%-*s] ", kBarCells, std::string(filled, '#'));
}

}  // namespace

void Progress::Show(int64_t count, absl::string_view detail) {
  const int columns = TerminalColumns();
  const bool is_due = since_shown_.seconds() >= (columns > 0 ? kBarSeconds : kLineSeconds);
  if (!is_due && count != done_ + 1 && count != last_) return;
  since_shown_.Restart();

  const double seconds_each = since_start_.seconds() / static_cast<double>(count - done_);
  const std::string facts = absl::StrFormat(
      "%s %d/%d  %s%s/%s  %s left", unit_, count, last_, detail, FormatSeconds(seconds_each), unit_,
      FormatClock(seconds_each * static_cast<double>(last_ - count)));
  if (columns == 0) {
    PrintNote(facts + "\n");
    return;
  }
  const std::string bar = Bar(static_cast<double>(count) / static_cast<double>(last_));
  const auto room = static_cast<size_t>(columns - 1);  // A line that wraps cannot be redrawn.
  ShowStatusLine(bar.size() + facts.size() <= room ? bar + facts : facts.substr(0, room));
}

}  // namespace pipeshard::cli
