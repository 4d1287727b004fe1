// The op table as tests see it: at least one small use of every op. Tests of gradients, of factor
// rules and of compiled plans are generated from it.
#pragma once

#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {

struct OpCase {
  std::string name;
  std::vector<Shape> operands;  // All float.
  std::function<Value(const std::vector<Value>&)> build;
};

inline void PrintTo(const OpCase& op_case, std::ostream* stream) { *stream << op_case.name; }

const std::vector<OpCase>& OpCases();

}  // namespace pipeshard
