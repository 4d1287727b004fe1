// Where state lies, as an input of a compilation.
#pragma once

#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// Gives a step's state the places that it has in `first`, and sums of gradients the layouts of
// their weights. Refuses a step whose state is not that plan's; one that `trains` must change the
// same.
absl::Status PlaceState(const proto::Plan& first, bool trains, ModuleTables& step);

// Refuses the step's plan if one of its meshes has come to need state that it was not given.
absl::Status CheckStateStayed(const ModuleTables& step, const proto::Plan& plan);

}  // namespace pipeshard
