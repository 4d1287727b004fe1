// Ctrl-C, SIGTERM, SIGHUP and SIGUSR1 as a request to clean up and then end.
#pragma once

#include <atomic>

namespace pipeshard::cli {

// From now on, the first such signal only sets the flag, which is to cancel waits. A second one
// ends the process at once. One that the process was told to ignore, as by nohup, stays ignored.
const std::atomic<bool>& CatchInterrupts();

// From now on, the first signal leaves that flag alone, and says that the progress will be saved;
// or, with false, it sets the flag again.
void DeferInterrupts(bool defers);

bool IsInterrupted();

// If a signal was caught, ends the process by it, so that a shell's loop stops too.
void EndIfInterrupted();

}  // namespace pipeshard::cli
