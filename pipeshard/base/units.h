// Quantities and lists as people read them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace pipeshard {

std::string FormatBytes(int64_t bytes);                    // "1.5 GiB"
std::string FormatSeconds(double seconds);                 // "12.3 ms"
std::string FormatCount(int64_t count);                    // "16.0M"
std::string Plural(int64_t count, absl::string_view noun,  // "1 stage", "2 stages"
                   absl::string_view suffix = "s");

// The shortest text that no other number has.
std::string FormatExactly(double value);

// Joins the first `most` items, and says how many more there are: "a; b; and 3 more".
std::string JoinSome(std::vector<std::string> items, size_t most, absl::string_view separator);

}  // namespace pipeshard
