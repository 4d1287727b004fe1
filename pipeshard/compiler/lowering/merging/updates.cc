// Programs that do the same to tensors that lie side by side, as an optimizer's do.
#include <algorithm>
#include <optional>
#include <string>

#include "pipeshard/compiler/lowering/merging/merge.h"

namespace pipeshard {
namespace {

bool IsOneNumber(const Strided& view) {
  return std::ranges::all_of(view.strides, [](int64_t stride) { return stride == 0; });
}

// A program whose tensors are dense and have their addresses, as a vector.
struct Sweep {
  struct Operand {
    Strided view;
    bool is_written = false;
    std::optional<Address> start = {};  // Of its first element.
  };

  int64_t BytesOf(const Operand& operand) const {
    return (IsOneNumber(operand.view) ? 1 : elements) * SizeOf(operand.view.dtype);
  }

  KernelPlace place;
  std::string program;
  int64_t elements = 0;
  std::vector<Operand> operands = {};  // The outputs come last.
};

std::optional<Sweep> SweepOf(KernelPlace place, const Storages& storages) {
  if (!IsPlaceless(*place) || NumElements(place->outputs[0].shape) < 2) return std::nullopt;
  Sweep sweep = {place, place->kernel.SerializeAsString(), NumElements(place->outputs[0].shape)};
  for (const bool is_written : {false, true}) {
    for (const Strided& view : is_written ? place->outputs : place->inputs) {
      std::optional<Address> start = storages[view.storage].address;
      if (start) start->offset += view.offset * SizeOf(view.dtype);
      if (!(start && view.IsDense()) && (is_written || !IsOneNumber(view))) return std::nullopt;
      sweep.operands.push_back({view, is_written, start});
    }
  }
  return sweep;
}

// Whether none writes what another touches, so that they may run in any order.
bool AreIndependent(const std::vector<Sweep>& sweeps) {
  struct Access {
    Address start;
    int64_t end = 0;
    KernelPlace place;
    bool writes = false;
  };
  std::vector<Access> accesses;
  for (const Sweep& sweep : sweeps) {
    for (const Sweep::Operand& each : sweep.operands) {
      if (!each.start) continue;
      accesses.push_back(
          {*each.start, each.start->offset + sweep.BytesOf(each), sweep.place, each.is_written});
    }
  }
  std::ranges::sort(accesses, {}, [](const Access& each) { return each.start; });
  std::vector<Access> open;  // Those that reach the next one.
  for (const Access& next : accesses) {
    std::erase_if(open, [&](const Access& each) {
      return Address{each.start.slot, each.end} <= next.start;
    });
    for (const Access& each : open) {
      if (each.place != next.place && (each.writes || next.writes)) return false;
    }
    open.push_back(next);
  }
  return true;
}

bool Continues(const Sweep& first, const Sweep& next) {
  const auto follows = [&](const Sweep::Operand& a, const Sweep::Operand& b) {
    if (a.view.dtype != b.view.dtype || IsOneNumber(a.view) != IsOneNumber(b.view)) return false;
    if (IsOneNumber(a.view))
      return a.view.storage == b.view.storage && a.view.offset == b.view.offset;
    return b.start == Address{a.start->slot, a.start->offset + first.BytesOf(a)};
  };
  return first.program == next.program &&
         std::ranges::equal(first.operands, next.operands, follows);
}

DraftKernel KernelOf(const Sweep& sweep, Storages& storages) {
  DraftKernel kernel = {sweep.place->kernel};
  for (auto [view, is_written, start] : sweep.operands) {
    if (IsOneNumber(view)) {
      view.shape = {sweep.elements};
      view.strides = {0};
    } else {
      view = storages.AddAt({view.dtype, {sweep.elements}}, *start);
    }
    (is_written ? kernel.outputs : kernel.inputs).push_back(std::move(view));
  }
  return kernel;
}

void MergeRun(KernelList& kernels, std::vector<Sweep> sweeps) {
  std::ranges::sort(sweeps, {}, [](const Sweep& sweep) { return sweep.operands.back().start; });
  for (size_t first = 0, next = 1; first < sweeps.size(); first = next++) {
    Sweep& merged = sweeps[first];
    for (; next < sweeps.size() && Continues(merged, sweeps[next]); ++next) {
      merged.elements += sweeps[next].elements;
      kernels.Erase(sweeps[next].place);
    }
    if (next > first + 1) kernels.Replace(merged.place, KernelOf(merged, kernels.storages()));
  }
}

}  // namespace

void MergeUpdates(KernelList& kernels) {
  for (KernelPlace place = kernels.begin(); place != kernels.end();) {
    std::vector<Sweep> run;
    for (; place != kernels.end(); ++place) {
      std::optional<Sweep> sweep = SweepOf(place, kernels.storages());
      if (!sweep) break;
      run.push_back(*std::move(sweep));
    }
    if (run.empty()) ++place;
    if (run.size() > 1 && AreIndependent(run)) MergeRun(kernels, std::move(run));
  }
}

}  // namespace pipeshard
