// Logits that a task makes and uses up, as it does when they are recomputed, never exist whole: its
// product, its loss and their gradients take one block of rows after another.
#include <algorithm>
#include <optional>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/lowering/merging/merge.h"

namespace pipeshard {
namespace {

constexpr int kWhole = -1;
constexpr int64_t kLeastClasses = 1024;  // With fewer, logits are no larger than other activations.
constexpr int64_t kRowGrain = 128;       // Blocks then begin at aligned addresses.

// For each of a kernel's inputs and then its output, the dimension that counts the logits' rows.
using RowDims = std::vector<int>;

std::optional<RowDims> RowDimsOfProduct(const DraftKernel& kernel, const Strided& logits) {
  const proto::MatMul::Skipping skips = kernel.kernel.matmul().skips();
  const bool sums_rows = kernel.inputs[0] == logits.Transposed({1, 0});
  if ((!sums_rows && kernel.inputs[0] != logits && kernel.outputs[0] != logits) ||
      kernel.inputs[1].storage == logits.storage) {
    return std::nullopt;
  }
  RowDims dims = sums_rows ? RowDims{1, 0} : RowDims{0, kWhole};
  if (skips != proto::MatMul::NOTHING)
    dims.push_back(sums_rows == (skips == proto::MatMul::TERMS) ? 0 : kWhole);
  while (dims.size() < kernel.inputs.size()) {
    const Strided& extra = kernel.inputs[dims.size()];
    if ((sums_rows && !extra.shape.empty()) || extra.storage == logits.storage) return std::nullopt;
    dims.push_back(extra.shape.size() == 2 ? 0 : kWhole);
  }
  if (sums_rows && kernel.outputs[0].dtype != DType::kFloat32) return std::nullopt;
  dims.push_back(sums_rows ? kWhole : 0);
  return dims;
}

std::optional<RowDims> RowDimsOf(const DraftKernel& kernel, const Strided& logits) {
  const proto::Kernel& kind = kernel.kernel;
  if (kind.has_matmul()) return RowDimsOfProduct(kernel, logits);
  if (kind.has_reduce() && kind.reduce().kind() == proto::Reduce::SUM &&
      kernel.outputs[0].dtype == DType::kFloat32 &&
      kernel.inputs[0] == logits.Reshaped({1, logits.shape[0], logits.shape[1]})) {
    return RowDims{1, kWhole};  // The gradient of a bias.
  }
  const bool is_of_rows =
      kind.has_log_sum_exp() || kind.has_cross_entropy() || kind.has_cross_entropy_gradient();
  if (!is_of_rows || std::ranges::count(kernel.inputs, logits) == 0) return std::nullopt;
  return RowDims(kernel.inputs.size() + 1, 0);
}

class LogitBlocks {
 public:
  LogitBlocks(KernelList& kernels, KernelPlace loss)
      : kernels_(kernels),
        loss_(loss),
        logits_(loss->inputs[loss->kernel.has_cross_entropy() ? 0 : 1]) {}

  // Gives the kernel after the loss, or after its blocks.
  KernelPlace Cut(int64_t block_rows) {
    const int64_t rows = logits_.shape[0];
    if (rows <= block_rows || logits_.shape[1] < kLeastClasses || !kernels_.IsPrivate(logits_) ||
        logits_.offset != 0 || !FindUsers())
      return std::next(loss_);
    const int64_t step = EvenBlock(rows, block_rows, kRowGrain);
    for (int64_t first = 0; first < rows; first += step) {
      for (const auto& [place, dims] : users_)
        kernels_.InsertBefore(loss_, BlockOf(*place, dims, first, std::min(rows, first + step)));
    }
    const KernelPlace last = std::prev(loss_);
    for (const auto& [place, dims] : users_) kernels_.Erase(place);
    kernels_.storages()[logits_.storage].bytes = step * logits_.strides[0] * SizeOf(logits_.dtype);
    return std::next(last);
  }

 private:
  // Whether all kernels of the logits can be cut, and can move to the loss.
  bool FindUsers() {
    std::vector<KernelPlace> all = kernels_.ReadersOf(logits_.storage);
    std::ranges::copy(kernels_.WritersOf(logits_.storage), std::back_inserter(all));
    std::vector<KernelPlace> others;  // Between the first of them and the last.
    bool is_after_loss = false;
    for (KernelPlace place = kernels_.WritersOf(logits_.storage)[0]; !all.empty(); ++place) {
      if (place == kernels_.end()) return false;
      is_after_loss |= place == loss_;
      if (std::erase(all, place) == 0) {
        others.push_back(place);
        const auto stays = [&](const auto& user) { return !Commute(*user.first, *place); };
        if (!is_after_loss && std::ranges::any_of(users_, stays)) return false;
        continue;
      }
      if (place == loss_) others.clear();
      const auto holds_back = [&](KernelPlace other) { return !Commute(*other, *place); };
      const std::optional<RowDims> dims = RowDimsOf(*place, logits_);
      if (!dims || (is_after_loss && std::ranges::any_of(others, holds_back))) return false;
      users_.emplace_back(place, *dims);
    }
    return true;
  }

  bool Commute(const DraftKernel& a, const DraftKernel& b) const {
    const Storages& storages = kernels_.storages();
    return !storages.Overlap(a.outputs, b.inputs) && !storages.Overlap(a.outputs, b.outputs) &&
           !storages.Overlap(a.inputs, b.outputs);
  }

  DraftKernel BlockOf(DraftKernel kernel, const RowDims& dims, int64_t begin, int64_t end) const {
    auto dim = dims.begin();
    for (std::vector<Strided>* views : {&kernel.inputs, &kernel.outputs}) {
      for (Strided& view : *views) {
        const int64_t shift = view.storage == logits_.storage ? begin : 0;
        if (*dim != kWhole) view = view.Sliced(*dim, begin - shift, end - shift);
        ++dim;
      }
    }
    if (dims.back() == kWhole && begin > 0) kernel.kernel.set_accumulate(true);
    return kernel;
  }

  KernelList& kernels_;
  const KernelPlace loss_;
  const Strided logits_;
  std::vector<std::pair<KernelPlace, RowDims>> users_;
};

}  // namespace

void CutLogits(KernelList& kernels, int64_t block_rows) {
  for (KernelPlace place = kernels.begin(); place != kernels.end();) {
    const bool is_loss =
        place->kernel.has_cross_entropy() || place->kernel.has_cross_entropy_gradient();
    place = is_loss ? LogitBlocks(kernels, place).Cut(block_rows) : std::next(place);
  }
}

}  // namespace pipeshard
