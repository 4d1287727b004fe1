#include "pipeshard/cli/common/console.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "pipeshard/base/file.h"
#include "pipeshard/plan/explain/words.h"

namespace pipeshard::cli {
namespace {

bool status_line_is_open = false;

bool Write(std::FILE* stream, absl::string_view text) {
  return std::fwrite(text.data(), 1, text.size(), stream) == text.size() &&
         std::fflush(stream) == 0;
}

}  // namespace

void GuardStandardStreams() {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  for (int number : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    // This takes the lowest free number. It is read-only, so that writes go on failing.
    if (fcntl(number, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

absl::Status PrintResult(absl::string_view text) {
  EndStatusLine();
  if (Write(stdout, text)) return absl::OkStatus();
  return absl::DataLossError(ErrnoMessage("cannot write to standard output"));
}

void PrintOutcome(absl::string_view text) {
  const absl::Status status = PrintResult(text);
  if (status.ok()) return;
  PrintWarning(status.message());
  PrintNote(text);
}

void PrintNote(absl::string_view text) {
  std::vector<std::string> lines = absl::StrSplit(text, '\n');
  for (std::string& line : lines) line = explain::Printable(line);
  EndStatusLine();
  Write(stderr, absl::StrJoin(lines, "\n"));
}

void PrintWarning(absl::string_view message) {
  PrintNote(absl::StrCat("warning: ", message, "\n"));
}

int TerminalColumns() {
  constexpr int kUsualColumns = 80;
  const bool is_dumb = absl::NullSafeStringView(std::getenv("TERM")) == "dumb";
  winsize size = {};
  if (is_dumb || ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0) return 0;
  return size.ws_col > 0 ? size.ws_col : kUsualColumns;
}

void ShowStatusLine(absl::string_view text) {
  Write(stderr, absl::StrCat("\r", text, "\033[K"));
  status_line_is_open = true;
}

void EndStatusLine() {
  if (std::exchange(status_line_is_open, false)) Write(stderr, "\n");
}

}  // namespace pipeshard::cli
