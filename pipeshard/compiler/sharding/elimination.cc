#include "pipeshard/compiler/sharding/elimination.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>
#include <utility>

namespace pipeshard {
namespace {

using Term = Elimination::Term;

// The terms that are left, and which variable should go next.
class TermGraph {
 public:
  TermGraph(size_t variables, std::vector<Term> terms)
      : terms_of_(variables), depth_(variables), ranks_(variables) {
    for (Term& term : terms) Add(std::move(term));
    for (int variable = 0; variable < static_cast<int>(variables); ++variable) Rank(variable);
  }

  bool empty() const { return queue_.empty(); }

  std::pair<int, std::vector<Term>> TakeNext() {
    const int variable = std::get<2>(queue_.extract(queue_.begin()).value());
    touched_ = NeighboursOf(variable);
    for (int other : touched_) depth_[other] = std::max(depth_[other], depth_[variable] + 1);
    std::vector<Term> taken;
    for (int term : std::exchange(terms_of_[variable], {})) {
      for (int other : terms_[term].variables) terms_of_[other].erase(term);
      taken.push_back(std::move(terms_[term]));
    }
    return {variable, std::move(taken)};
  }

  // What stands for the terms that were taken last.
  void Replace(std::vector<Term> terms) {
    for (Term& term : terms) Add(std::move(term));
    for (int variable : touched_) {
      queue_.erase(ranks_[variable]);
      Rank(variable);
    }
  }

 private:
  void Add(Term term) {
    for (int variable : term.variables) terms_of_[variable].insert(static_cast<int>(terms_.size()));
    terms_.push_back(std::move(term));
  }

  std::set<int> NeighboursOf(int variable) const {
    std::set<int> neighbours;
    for (int term : terms_of_[variable]) {
      neighbours.insert(terms_[term].variables.begin(), terms_[term].variables.end());
    }
    neighbours.erase(variable);
    return neighbours;
  }

  // Fewest neighbours first; but an end of the chain gets no head start, and the least touched go
  // before others. All layers then shrink in step, and so in the same way.
  void Rank(int variable) {
    ranks_[variable] = {std::max<size_t>(NeighboursOf(variable).size(), 2), depth_[variable],
                        variable};
    queue_.insert(ranks_[variable]);
  }

  std::vector<Term> terms_;
  std::vector<std::set<int>> terms_of_;
  std::vector<int> depth_;
  std::vector<std::tuple<size_t, int, int>> ranks_;
  std::set<std::tuple<size_t, int, int>> queue_;
  std::set<int> touched_;
};

// The entries of a term's table along one variable, while the others have the given values.
struct Line {
  Line(const Term& term, const Elimination::Table& table, int along, const std::vector<int>& sizes,
       const std::vector<int>& values)
      : first(table.data()) {
    int64_t step = 1;
    for (auto variable = term.variables.rbegin(); variable != term.variables.rend(); ++variable) {
      if (*variable == along) {
        stride = step;
      } else {
        first += step * values[*variable];
      }
      step *= sizes[*variable];
    }
  }

  void AddTo(std::vector<double>& sums, int64_t offset = 0) const {
    for (int64_t i = 0; i < std::ssize(sums); ++i) sums[i] += first[offset + i * stride];
  }

  const double* first;
  int64_t stride = 0;
};

}  // namespace

Elimination::Elimination(std::vector<int> choices, std::vector<Term> terms, int tables,
                         int64_t most_work)
    : choices_(std::move(choices)), given_tables_(tables), most_work_(most_work) {
  TermGraph graph(choices_.size(), std::move(terms));
  while (!graph.empty()) {
    auto [variable, taken] = graph.TakeNext();
    removals_.push_back({variable, taken});
    graph.Replace(Remove(variable, std::move(taken)));
  }
  table_of_step_.clear();
}

std::vector<Term> Elimination::Remove(int variable, std::vector<Term> terms) {
  std::ranges::sort(terms);
  std::vector<std::vector<Term>> groups;
  std::vector<std::set<int>> scopes;
  const auto has_room = [&](std::set<int> scope, const Term& term) {
    const size_t before = scope.size();
    scope.insert(term.variables.begin(), term.variables.end());
    double work = 1;
    for (int member : scope) work *= choices_[member];
    return scope.size() == std::max(before, term.variables.size()) ||
           work <= static_cast<double>(most_work_);
  };
  for (Term& term : terms) {
    size_t group = 0;
    while (group < groups.size() && !has_room(scopes[group], term)) ++group;
    groups.resize(std::max(groups.size(), group + 1));
    scopes.resize(groups.size());
    scopes[group].insert(term.variables.begin(), term.variables.end());
    groups[group].push_back(std::move(term));
  }
  exact_ = exact_ && groups.size() <= 1;
  std::vector<Term> results;
  results.reserve(groups.size());
  for (std::vector<Term>& group : groups) results.push_back(Combine(variable, std::move(group)));
  return results;
}

Term Elimination::Combine(int variable, std::vector<Term> terms) {
  std::set<int> others;
  for (const Term& term : terms) others.insert(term.variables.begin(), term.variables.end());
  others.erase(variable);
  std::vector<int> scope(others.begin(), others.end());
  scope.push_back(variable);
  Step step = {std::move(terms)};
  for (Term& term : step.terms) {
    for (int& member : term.variables) {
      member = static_cast<int>(std::ranges::find(scope, member) - scope.begin());
    }
  }
  for (int member : scope) step.sizes.push_back(choices_[member]);
  const auto [entry, is_new] = table_of_step_.emplace(step, given_tables_ + steps_.size());
  if (is_new) steps_.push_back(std::move(step));
  scope.pop_back();
  return {entry->second, std::move(scope)};
}

// Works on a row of the result at a time, along the last variable that stays. What does not change
// along the row is added once, and if that is infinite the row is not looked at.
Elimination::Table Elimination::Run(const Step& step, const std::vector<Table>& tables) {
  const int removed = static_cast<int>(step.sizes.size()) - 1;
  const int along = removed - 1;
  const int64_t width = along < 0 ? 1 : step.sizes[along];
  Table result;
  std::vector<int> values(step.sizes.size());
  std::vector<double> fixed(step.sizes[removed]);
  std::vector<double> row(width);
  std::vector<std::pair<Line, int64_t>> varying;  // Along the row, and the stride of the removed.
  for (int carry = 0; carry >= 0;) {
    std::ranges::fill(fixed, 0);
    varying.clear();
    for (const Term& term : step.terms) {
      const Line across(term, tables[term.table], removed, step.sizes, values);
      const Line line(term, tables[term.table], along, step.sizes, values);
      if (line.stride == 0) {
        across.AddTo(fixed);
      } else {
        varying.emplace_back(line, across.stride);
      }
    }
    const auto least = result.insert(result.end(), width, INFINITY);
    for (int64_t choice = 0; choice < std::ssize(fixed); ++choice) {
      if (std::isinf(fixed[choice])) continue;
      std::ranges::fill(row, fixed[choice]);
      for (const auto& [line, stride] : varying) line.AddTo(row, choice * stride);
      for (int64_t i = 0; i < width; ++i) least[i] = std::min(least[i], row[i]);
    }
    for (carry = along - 1; carry >= 0 && ++values[carry] == step.sizes[carry]; --carry)
      values[carry] = 0;
  }
  return result;
}

std::vector<int> Elimination::Minimize(std::vector<Table> tables) const {
  for (const Step& step : steps_) tables.push_back(Run(step, tables));
  std::vector<int> values(choices_.size());
  std::vector<double> sums;
  for (auto removal = removals_.rbegin(); removal != removals_.rend(); ++removal) {
    sums.assign(choices_[removal->variable], 0);
    for (const Term& term : removal->terms) {
      Line(term, tables[term.table], removal->variable, choices_, values).AddTo(sums);
    }
    values[removal->variable] = static_cast<int>(std::ranges::min_element(sums) - sums.begin());
  }
  return values;
}

}  // namespace pipeshard
