// Programs that the kernel before them can do as it writes its result.
#include <algorithm>
#include <optional>

#include "pipeshard/compiler/lowering/merging/merge.h"
#include "pipeshard/compiler/lowering/values/fusion.h"

namespace pipeshard {
namespace {

// Whether it adds up its inputs, each once, into one dense output.
bool IsPlainSum(const DraftKernel& kernel) {
  const proto::Elementwise& program = kernel.kernel.elementwise();
  if (program.steps().empty() || kernel.outputs.size() != 1 || !kernel.outputs[0].IsDense())
    return false;
  std::vector<int> uses(kernel.inputs.size() + program.steps_size());
  ++uses[program.results(0)];
  for (const proto::Elementwise::Step& step : program.steps()) {
    if (step.function() != proto::FN_ADD) return false;
    for (const int operand : step.operands()) ++uses[operand];
  }
  return std::ranges::count(uses, 1) == std::ssize(uses);
}

DraftKernel SumOf(const std::vector<Strided>& terms, const Strided& target) {
  FusedProgram program(target.shape);
  FusedProgram::Term sum = program.Load(terms[0]);
  for (size_t i = 1; i < terms.size(); ++i) {
    sum = program.Apply(proto::FN_ADD, target.dtype, {sum, program.Load(terms[i])});
  }
  program.Store(sum, target);
  return std::move(program).Finish();
}

// The one row that a view repeats, if it is dense and has that length.
std::optional<Strided> RepeatedRow(const Strided& view, int64_t length) {
  if (view.shape.empty() || view.shape.back() != length || view.strides.back() != 1) return {};
  for (size_t dim = 0; dim + 1 < view.shape.size(); ++dim) {
    if (view.shape[dim] > 1 && view.strides[dim] != 0) return {};
  }
  return Strided{view.storage, view.offset, view.dtype, {length}, {1}};
}

class SumFolder {
 public:
  SumFolder(KernelList& kernels, KernelPlace sum)
      : kernels_(kernels), sum_(sum), terms_(sum->inputs) {}

  // Gives the kernel after the sum.
  KernelPlace Fold() {
    while (FoldOneTerm()) {
    }
    const Strided target = sum_->outputs[0];
    if (terms_.size() > 1) {
      if (terms_.size() < sum_->inputs.size()) kernels_.Replace(sum_, SumOf(terms_, target));
      return std::next(sum_);
    }
    const KernelPlace host = kernels_.WritersOf(terms_[0].storage)[0];
    DraftKernel kernel = *host;
    kernel.outputs[0] = target.Reshaped(kernel.outputs[0].shape).value();
    kernels_.Replace(host, std::move(kernel));
    return kernels_.Erase(sum_);
  }

 private:
  // The earliest host first, so that each of several products can take the one before it.
  bool FoldOneTerm() {
    std::vector<KernelPlace> hosts;
    for (const Strided& term : terms_) {
      if (const KernelPlace host = HostOf(term); host != kernels_.end()) hosts.push_back(host);
    }
    std::ranges::stable_sort(hosts, {}, [](KernelPlace host) { return host->position; });
    for (const KernelPlace host : hosts) {
      for (auto term = terms_.begin(); term != terms_.end(); ++term) {
        if (kernels_.IsWrittenBetween(host, sum_, {*term}) || !Give(*term, host)) continue;
        terms_.erase(term);
        return true;
      }
    }
    return false;
  }

  // The kernel that makes all of the term, for this sum alone, and could add to it.
  KernelPlace HostOf(const Strided& term) {
    const KernelPlace host = kernels_.OnlyWriterOf(term);
    if (host == kernels_.end() || host->kernel.accumulate()) return kernels_.end();
    const Strided& result = host->outputs[0];
    const bool fits = (host->kernel.has_matmul() || host->kernel.has_norm_input_gradient()) &&
                      term.dtype == sum_->outputs[0].dtype &&
                      NumElements(term.shape) == NumElements(result.shape) &&
                      term == result.Reshaped(term.shape);
    return fits ? host : kernels_.end();
  }

  bool Give(const Strided& term, KernelPlace host) {
    DraftKernel kernel = *host;
    const Strided result = kernel.outputs[0];
    const bool is_product = kernel.kernel.has_matmul();
    const int fixed_inputs =
        !is_product ? 4 : (kernel.kernel.matmul().skips() != proto::MatMul::NOTHING ? 3 : 2);
    const auto extra_of_rank = [&](size_t rank) {
      return std::find_if(kernel.inputs.begin() + fixed_inputs, kernel.inputs.end(),
                          [&](const Strided& view) { return view.shape.size() == rank; });
    };
    const auto addend = extra_of_rank(result.shape.size());
    const std::optional<Strided> row = RepeatedRow(term, result.shape.back());
    if (row && is_product && extra_of_rank(1) == kernel.inputs.end()) {
      const std::optional<Strided> bias =
          row->dtype == result.dtype ? row : CastEarly(*row, result.dtype);
      if (!bias) return false;
      kernel.inputs.insert(addend, *bias);
    } else if (addend == kernel.inputs.end() && term.IsDense() && term.dtype == result.dtype) {
      kernel.inputs.push_back(term.Reshaped(result.shape).value());
    } else {
      return false;
    }
    kernels_.Replace(host, std::move(kernel));
    return true;
  }

  // As under PyTorch's autocast, a bias is rounded to its product's type. That comes first in the
  // task, where nothing waits for it.
  std::optional<Strided> CastEarly(const Strided& row, DType dtype) {
    if (dtype != DType::kBFloat16 || row.dtype != DType::kFloat32 ||
        !kernels_.WritersOf(row.storage).empty()) {
      return std::nullopt;
    }
    Strided cast = kernels_.Allocate({dtype, row.shape});
    kernels_.InsertBefore(kernels_.begin(), SumOf({row}, cast));
    return cast;
  }

  KernelList& kernels_;
  const KernelPlace sum_;
  std::vector<Strided> terms_;
};

bool IsCopy(const DraftKernel& kernel) {
  return kernel.kernel.has_elementwise() && kernel.kernel.elementwise().steps().empty() &&
         kernel.inputs.size() == 1 && kernel.outputs.size() == 1 &&
         kernel.inputs[0].dtype == kernel.outputs[0].dtype;
}

// What fused attention needs of the rows of its heads.
bool HasAlignedRows(const Strided& heads) {
  constexpr int64_t kElements = 8;
  const auto is_aligned = [](int64_t elements) { return elements % kElements == 0; };
  return heads.strides.back() == 1 && is_aligned(heads.offset) &&
         std::all_of(heads.strides.begin(), heads.strides.end() - 1, is_aligned);
}

// Whether the attention that wrote the copy's input now writes its output.
bool Redirect(KernelList& kernels, KernelPlace copy) {
  const Strided& source = copy->inputs[0];
  const KernelPlace writer = kernels.OnlyWriterOf(source);
  if (writer == kernels.end() || !writer->kernel.has_attention_gradient() ||
      std::ranges::count(source.strides, 0) > 0 || !kernels.IsFresh(copy->outputs[0])) {
    return false;
  }
  DraftKernel kernel = *writer;
  const auto heads_end = kernel.outputs.begin() + 3;
  const auto result =
      std::ranges::find(kernel.outputs.begin(), heads_end, source.storage, &Strided::storage);
  if (result == heads_end || NumElements(result->shape) != NumElements(source.shape)) return false;
  const std::optional<Strided> target = copy->outputs[0].Following(source, *result);
  if (!target || !HasAlignedRows(*target)) return false;
  *result = *target;
  kernels.Replace(writer, std::move(kernel));
  return true;
}

}  // namespace

void FoldSums(KernelList& kernels) {
  for (KernelPlace place = kernels.begin(); place != kernels.end();) {
    // Memory that the task did not make may be that of a product's operands.
    const bool folds = IsPlainSum(*place) && kernels.IsFresh(place->outputs[0]);
    place = folds ? SumFolder(kernels, place).Fold() : std::next(place);
  }
}

void RedirectAttention(KernelList& kernels) {
  for (KernelPlace place = kernels.begin(); place != kernels.end();) {
    place = IsCopy(*place) && Redirect(kernels, place) ? kernels.Erase(place) : std::next(place);
  }
}

}  // namespace pipeshard
