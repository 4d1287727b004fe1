#include "pipeshard/compiler/ir/factor_rule.h"

#include <map>

#include "pipeshard/base/check.h"

namespace pipeshard {

FactorRule FactorRule::FromPatterns(const OpTypes& types, const std::vector<std::string>& operands,
                                    const std::vector<std::string>& results) {
  FactorRule rule;
  std::map<char, int> factor_of;
  const auto parse = [&](const Shape& shape, const std::string& pattern) {
    PIPESHARD_CHECK(pattern.size() == shape.size());
    Dims dims(shape.size());
    for (size_t i = 0; i < shape.size(); ++i) {
      if (pattern[i] == '_' || shape[i] <= 1) continue;
      if (!factor_of.contains(pattern[i])) factor_of[pattern[i]] = rule.AddFactor({shape[i]});
      dims[i] = {factor_of[pattern[i]]};
    }
    return dims;
  };
  for (size_t i = 0; i < types.operands.size(); ++i) {
    rule.operands.push_back(parse(types.operands[i].shape, operands.at(i)));
  }
  for (size_t i = 0; i < types.results.size(); ++i) {
    rule.results.push_back(parse(types.results[i].shape, results.at(i)));
  }
  return rule;
}

int FactorRule::AddFactor(Factor factor) {
  factors.push_back(factor);
  return static_cast<int>(factors.size()) - 1;
}

void FactorRule::NeedsPosition(const std::vector<int>& dim) {
  for (int factor : dim) factors[factor].needs_position = true;
}

FactorRule FactorRule::WithoutPositions() const {
  FactorRule rule = *this;
  for (Factor& factor : rule.factors) factor.splittable &= !factor.needs_position;
  return rule;
}

std::optional<FactorRule::Part> FactorRule::PartAt(const Dims& dims, const DimFactor& place) const {
  int64_t inner = 1;
  for (auto id = dims[place.dim].rbegin(); id != dims[place.dim].rend(); ++id) {
    const Factor& factor = factors[*id];
    if (factor.splittable && (!factor.needs_position || factor.size == place.size) &&
        place.inner % inner == 0 && (factor.size * inner) % (place.size * place.inner) == 0) {
      return Part{*id, place.size, place.inner / inner};
    }
    inner *= factor.size;
  }
  return std::nullopt;
}

std::optional<DimFactor> FactorRule::PlaceOf(const Dims& dims, const Part& part) const {
  for (int dim = 0; dim < std::ssize(dims); ++dim) {
    int64_t inner = part.inner;
    for (auto id = dims[dim].rbegin(); id != dims[dim].rend(); ++id) {
      if (*id == part.factor) return DimFactor{dim, part.size, inner};
      inner *= factors[*id].size;
    }
  }
  return std::nullopt;
}

std::string Letters(size_t count, std::optional<size_t> whole_axis) {
  std::string letters;
  for (size_t i = 0; i < count; ++i) letters += i == whole_axis ? '_' : static_cast<char>('A' + i);
  return letters;
}

}  // namespace pipeshard
