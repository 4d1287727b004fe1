#include "pipeshard/compiler/lowering/values/fusion.h"

#include <algorithm>
#include <bit>

#include "pipeshard/plan/query/queries.h"

namespace pipeshard {

FusedProgram::Term FusedProgram::Load(const Strided& view) {
  const Strided input = view.BroadcastTo(shape_);
  const auto index = std::ranges::find(draft_.inputs, input) - draft_.inputs.begin();
  if (index == std::ssize(draft_.inputs)) draft_.inputs.push_back(input);
  return {true, static_cast<int>(index)};
}

FusedProgram::Term FusedProgram::Constant(DType dtype, double value) {
  const Term term = Apply(proto::FN_CONSTANT, dtype, {});
  program_.mutable_steps(term.index)->set_constant(value);
  return term;
}

FusedProgram::Term FusedProgram::Index(bool add_first_row) {
  const Term term = Apply(proto::FN_INDEX, DType::kInt64, {});
  program_.mutable_steps(term.index)->set_add_first_row(add_first_row);
  return term;
}

FusedProgram::Term FusedProgram::Apply(proto::Function function, DType dtype,
                                       std::vector<Term> operands) {
  proto::Elementwise::Step& step = *program_.add_steps();
  step.set_function(function);
  step.set_type(ToProto(dtype));
  operands_.push_back(std::move(operands));
  return {false, program_.steps_size() - 1};
}

std::vector<FusedProgram::Term> FusedProgram::Splice(const proto::Elementwise& program,
                                                     std::vector<Term> inputs) {
  std::vector<Term> values = std::move(inputs);
  const auto terms_of = [&](const auto& numbers) {
    std::vector<Term> terms;
    for (const int number : numbers) terms.push_back(values[number]);
    return terms;
  };
  for (const proto::Elementwise::Step& step : program.steps()) {
    std::vector<Term> operands = terms_of(step.operands());
    if (const std::optional<Term> known = Find(step, operands)) {
      values.push_back(*known);
      continue;
    }
    operands_.push_back(std::move(operands));
    (*program_.add_steps() = step).clear_operands();
    values.push_back({false, program_.steps_size() - 1});
  }
  return terms_of(program.results());
}

std::optional<FusedProgram::Term> FusedProgram::Find(const proto::Elementwise::Step& step,
                                                     const std::vector<Term>& operands) const {
  for (int index = 0; index < program_.steps_size(); ++index) {
    const proto::Elementwise::Step& own = program_.steps(index);
    if (own.function() == step.function() && operands_[index] == operands &&
        own.type() == step.type() && own.add_first_row() == step.add_first_row() &&
        std::bit_cast<uint64_t>(own.constant()) == std::bit_cast<uint64_t>(step.constant())) {
      return Term{false, index};
    }
  }
  return std::nullopt;
}

void FusedProgram::Store(Term term, const Strided& target) {
  results_.push_back(term);
  draft_.outputs.push_back(target);
}

DraftKernel FusedProgram::Finish() && {
  const auto number = [&](Term term) {
    return term.index + (term.is_input ? 0 : static_cast<int>(draft_.inputs.size()));
  };
  for (int step = 0; step < program_.steps_size(); ++step) {
    for (Term operand : operands_[step])
      program_.mutable_steps(step)->add_operands(number(operand));
  }
  for (Term result : results_) program_.add_results(number(result));
  *draft_.kernel.mutable_elementwise() = std::move(program_);
  return std::move(draft_);
}

}  // namespace pipeshard
