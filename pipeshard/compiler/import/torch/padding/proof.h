// Proves that a program's outputs stay the same when its inputs are padded at their ends, so that
// batches of many lengths can share the programs of a few.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "pipeshard/compiler/import/torch/program.h"

namespace pipeshard::aten {

// What to pad each input with that the second numbers make larger. Nothing if no choice is proved.
// The gradients then stay the same too. Dropout draws other masks.
std::optional<std::map<std::string, double>> FindHarmlessFills(
    const Program& program, const std::vector<double>& numbers,
    const std::vector<double>& padded_numbers);

}  // namespace pipeshard::aten
