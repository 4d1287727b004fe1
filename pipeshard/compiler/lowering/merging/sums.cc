// Kernels that add to sums which outlast their task, such as gradients.
#include <algorithm>
#include <optional>
#include <set>

#include "pipeshard/compiler/lowering/merging/merge.h"

namespace pipeshard {
namespace {

// The sums of a norm follow its input's gradient within this many kernels.
constexpr int kMostNormDistance = 4;

using AddressKey = std::pair<SlotId, int64_t>;

std::optional<AddressKey> AddressKeyOf(const Strided& view, const Storages& storages) {
  const std::optional<Address>& address = storages[view.storage].address;
  if (!address) return std::nullopt;
  return AddressKey{address->slot, address->offset + view.offset * SizeOf(view.dtype)};
}

bool Clears(const DraftKernel& kernel) {
  const auto& steps = kernel.kernel.elementwise().steps();
  return kernel.inputs.empty() && kernel.outputs.size() == 1 && steps.size() == 1 &&
         steps[0].function() == proto::FN_CONSTANT && steps[0].constant() == 0;
}

struct Adders {
  std::set<int> tasks;
  DraftKernel* first = nullptr;
};

// Whether the kernel is the scale's gradient of that norm; or if it has one, the bias's.
bool IsNextSumOf(const DraftKernel& gradient, const DraftKernel& kernel) {
  if (kernel.outputs[0].dtype != DType::kFloat32) return false;
  if (gradient.outputs.size() == 1) {
    return kernel.kernel.has_norm_scale_gradient() &&
           std::equal(kernel.inputs.begin(), kernel.inputs.end(), gradient.inputs.begin());
  }
  const Strided& dy = gradient.inputs[0];
  return gradient.outputs.size() == 2 && kernel.kernel.has_reduce() &&
         kernel.kernel.reduce().kind() == proto::Reduce::SUM &&
         kernel.kernel.accumulate() == gradient.kernel.accumulate() &&
         kernel.inputs[0] == dy.Reshaped({1, dy.shape[0], dy.shape[1]});
}

// Whether it adds the squares of all of a placed tensor to a sum.
bool AddsSquares(const DraftKernel& kernel, const Storages& storages) {
  if (!kernel.kernel.has_reduce() || kernel.kernel.reduce().kind() != proto::Reduce::SUM_OF_SQUARES)
    return false;
  const Strided& terms = kernel.inputs[0];
  return kernel.kernel.accumulate() && NumElements(kernel.outputs[0].shape) == 1 &&
         terms.dtype == DType::kFloat32 && storages[terms.storage].address;
}

// They all add to the same sum.
void MergeNeighbours(KernelList& kernels, std::vector<KernelPlace> run) {
  Storages& storages = kernels.storages();
  const auto start_of = [&](KernelPlace place) {
    return *AddressKeyOf(place->inputs[0], storages);
  };
  std::ranges::sort(run, {}, start_of);
  for (size_t first = 0, next = 0; first < run.size(); first = next) {
    const auto [slot, offset] = start_of(run[first]);
    TensorType all = {DType::kFloat32, {1, 0, 1}};
    for (; next < run.size() && start_of(run[next]) == AddressKey{slot, offset + all.bytes()};
         ++next) {
      all.shape[1] += run[next]->inputs[0].shape[1];
    }
    for (size_t i = first + 1; i < next; ++i) kernels.Erase(run[i]);
    DraftKernel kernel = *run[first];
    kernel.inputs = {storages.AddAt(all, {slot, offset})};
    kernels.Replace(run[first], std::move(kernel));
  }
}

}  // namespace

std::set<Address> OverwriteSums(std::deque<DraftTask>& tasks, Storages& storages) {
  std::set<Address> overwritten;
  std::map<AddressKey, Adders> adders;
  for (DraftTask& task : tasks) {
    for (DraftKernel& kernel : task.kernels) {
      for (const Strided& view : kernel.outputs) {
        const std::optional<AddressKey> key = AddressKeyOf(view, storages);
        if (!key || Clears(kernel)) continue;
        adders[*key].tasks.insert(task.id);
        if (adders[*key].first == nullptr) adders[*key].first = &kernel;
      }
    }
  }
  for (DraftTask& task : tasks) {
    for (DraftKernel& kernel : task.kernels) {
      const auto key = Clears(kernel) ? AddressKeyOf(kernel.outputs[0], storages) : std::nullopt;
      if (!key || adders[*key].tasks.size() != 1 || adders[*key].tasks.contains(task.id)) continue;
      DraftKernel& first = *adders[*key].first;
      if (!first.kernel.accumulate() ||
          NumElements(first.outputs[0].shape) != NumElements(kernel.outputs[0].shape))
        continue;
      first.kernel.set_accumulate(false);
      kernel.outputs.clear();
      overwritten.insert({key->first, key->second});
    }
  }
  for (DraftTask& task : tasks) {
    KernelList kernels(task, storages);
    for (KernelPlace place = kernels.begin(); place != kernels.end();) {
      place = place->outputs.empty() ? kernels.Erase(place) : std::next(place);
    }
  }
  return overwritten;
}

void MergeNormGradients(KernelList& kernels) {
  for (KernelPlace gradient = kernels.begin(); gradient != kernels.end(); ++gradient) {
    if (!gradient->kernel.has_norm_input_gradient()) continue;
    KernelPlace next = std::next(gradient);
    for (int distance = 0; distance < kMostNormDistance && next != kernels.end(); ++distance) {
      if (!IsNextSumOf(*gradient, *next) || kernels.IsUsedBetween(gradient, next, next->outputs)) {
        ++next;
        continue;
      }
      DraftKernel merged = *gradient;
      merged.outputs.push_back(next->outputs[0].Reshaped(merged.inputs[2].shape).value());
      merged.kernel.set_accumulate(next->kernel.accumulate());
      kernels.Replace(gradient, std::move(merged));
      next = kernels.Erase(next);
    }
  }
}

void MergeSumsOfSquares(KernelList& kernels) {
  for (KernelPlace place = kernels.begin(); place != kernels.end();) {
    std::vector<KernelPlace> run;
    for (; place != kernels.end() && AddsSquares(*place, kernels.storages()) &&
           (run.empty() || place->outputs == run[0]->outputs);
         ++place) {
      run.push_back(place);
    }
    if (run.empty()) ++place;
    if (run.size() > 1) MergeNeighbours(kernels, std::move(run));
  }
}

}  // namespace pipeshard
