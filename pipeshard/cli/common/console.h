// What the program says. Results go to standard output, and all else to standard error.
#pragma once

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace pipeshard::cli {

// Makes a closed stream an error to report rather than a signal, and keeps its descriptor's number
// from going to the next file that is opened.
void GuardStandardStreams();

absl::Status PrintResult(absl::string_view text);
// For a command whose real result is a file: if the text cannot be written, that is only a warning.
void PrintOutcome(absl::string_view text);

// These go below the status line. A note is one or more whole lines. It may quote a model's names,
// so its other control characters are escaped.
void PrintNote(absl::string_view text);
void PrintWarning(absl::string_view message);

// The width of the terminal that shows standard error, or 0 if it is none or cannot redraw a line.
int TerminalColumns();
// Replaces the status line on that terminal.
void ShowStatusLine(absl::string_view text);
// Leaves the status line standing, if there is one.
void EndStatusLine();

}  // namespace pipeshard::cli
