#pragma once

#include <vector>

#include "pipeshard/compiler/lowering/values/storage.h"

namespace pipeshard {

// A program that unpacks or adds up the result of a collective would wait for it at once. If that
// runs beside the task, this moves the program to a later place. No kernel passes one of `cuts`,
// which are sorted counts of kernels, and the task's `kernels_after` is no longer valid.
void PostponeWaits(DraftTask& task, std::vector<int> cuts, const Storages& storages);

}  // namespace pipeshard
