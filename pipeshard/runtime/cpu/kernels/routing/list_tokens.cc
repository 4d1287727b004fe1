// The tokens that the ranks of an expert axis need of each other.
#include <algorithm>

#include "pipeshard/base/shape.h"
#include "pipeshard/runtime/cpu/kernels/common/families.h"

namespace pipeshard::cpu {
namespace {

// Calls `visit(token, place in its tile)` for the tokens of a tile that choose one of `experts`.
template <typename Visit>
void ForEachNeeded(const proto::View& view, const int64_t* choices, Interval tile, Interval experts,
                   const Visit& visit) {
  const auto is_there = [&](int64_t expert) {
    return expert >= experts.begin && expert < experts.end;
  };
  const int64_t run = tile.size() * view.shape(2);
  const int64_t k = view.shape(3);
  for (int64_t place = 0; place < view.shape(0) * run; ++place) {
    const int64_t token = (place / run * view.shape(1) + tile.begin) * view.shape(2) + place % run;
    if (std::any_of(choices + token * k, choices + (token + 1) * k, is_there)) visit(token, place);
  }
}

void ListTokens(const proto::Kernel& kernel, const KernelArguments& arguments, int64_t own_rank) {
  const proto::View& choices = kernel.inputs(0);
  const int64_t ranks = kernel.outputs(2).shape(1);
  auto* counts = Start<int64_t>(kernel.outputs(2), arguments);
  for (const bool is_own : {true, false}) {
    const proto::View& list = kernel.outputs(is_own ? 0 : 1);
    auto* next = Start<int64_t>(list, arguments);
    std::fill_n(next, NumElements(list.shape()), -1);
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const int64_t* const first = next;
      ForEachNeeded(choices, Start<int64_t>(choices, arguments),
                    EvenPart({0, choices.shape(1)}, ranks, is_own ? own_rank : rank),
                    EvenPart({0, kernel.list_tokens().experts()}, ranks, is_own ? rank : own_rank),
                    [&](int64_t token, int64_t place) { *next++ = is_own ? place : token; });
      *counts++ = next - first;
    }
  }
}

}  // namespace

Prepared PrepareListTokens(const proto::Kernel& kernel, int rank) {
  return Calling([rank](const proto::Kernel& own,
                        const KernelArguments& arguments) { ListTokens(own, arguments, rank); },
                 kernel);
}

}  // namespace pipeshard::cpu
