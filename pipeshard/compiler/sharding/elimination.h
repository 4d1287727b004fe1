// Minimizes a sum of tables over discrete variables, by eliminating one variable at a time. That is
// exact, and cheap while the graph of the variables is narrow.
//
// The order is worked out once, for any number of sets of costs. Eliminations that read the same
// tables in the same way are done once, so a model's repeated layers cost no more than one.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

namespace pipeshard {

class Elimination {
 public:
  // Row-major in its variables, which are distinct. Any number of terms may share a table.
  struct Term {
    int table = 0;
    std::vector<int> variables;

    auto operator<=>(const Term&) const = default;
  };
  using Table = std::vector<double>;

  // Where an elimination would take more than `most_work` sums, its terms are minimized in groups.
  Elimination(std::vector<int> choices, std::vector<Term> terms, int tables, int64_t most_work);

  // False if some terms had to be grouped. The result is then good, but may not be the best.
  bool exact() const { return exact_; }
  // A choice for each variable.
  std::vector<int> Minimize(std::vector<Table> tables) const;

 private:
  // Makes a table. Its terms count variables by position: those of the result, and then the one
  // that goes.
  struct Step {
    std::vector<Term> terms;
    std::vector<int> sizes;

    auto operator<=>(const Step&) const = default;
  };
  struct Removal {
    int variable = 0;
    std::vector<Term> terms;
  };

  std::vector<Term> Remove(int variable, std::vector<Term> terms);
  Term Combine(int variable, std::vector<Term> terms);
  static Table Run(const Step& step, const std::vector<Table>& tables);

  std::vector<int> choices_;
  int given_tables_;
  int64_t most_work_;
  bool exact_ = true;
  std::vector<Step> steps_;
  std::map<Step, int> table_of_step_;
  std::vector<Removal> removals_;
};

}  // namespace pipeshard
