// Builds one elementwise kernel out of many pointwise functions.
#pragma once

#include <optional>
#include <vector>

#include "pipeshard/compiler/lowering/values/storage.h"

namespace pipeshard {

class FusedProgram {
 public:
  // An input or a step.
  struct Term {
    bool is_input = false;
    int index = 0;
    bool operator==(const Term&) const = default;
  };

  explicit FusedProgram(Shape shape) : shape_(std::move(shape)) {}
  const Shape& shape() const { return shape_; }

  // The view is broadcast to the program's shape.
  Term Load(const Strided& view);
  Term Constant(DType dtype, double value);
  Term Index(bool add_first_row);
  Term Apply(proto::Function function, DType dtype, std::vector<Term> operands);
  // Adds another program's steps, on those terms as its inputs, and gives its results. It
  // repeats no step that this one has.
  std::vector<Term> Splice(const proto::Elementwise& program, std::vector<Term> inputs);
  void Store(Term term, const Strided& target);

  DraftKernel Finish() &&;

 private:
  std::optional<Term> Find(const proto::Elementwise::Step& step,
                           const std::vector<Term>& operands) const;

  Shape shape_;
  DraftKernel draft_;
  proto::Elementwise program_;
  std::vector<std::vector<Term>> operands_;  // By step. They get their numbers at the end.
  std::vector<Term> results_;
};

}  // namespace pipeshard
