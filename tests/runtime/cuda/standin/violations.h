#pragma once

#include <string>

namespace pipeshard::standin {

// Gives the first violation, or "" if there is none, and lets calls succeed again.
std::string TakeViolation();

}  // namespace pipeshard::standin
