// Rewrites of lowered tasks that save passes over memory.
#pragma once

#include <deque>
#include <map>
#include <set>

#include "pipeshard/compiler/lowering/merging/kernel_list.h"

namespace pipeshard {

// By the address of a device's own sum: where its tile of all devices' sum goes, if not over it.
using ScatteredSums = std::map<Address, Storage>;

struct MergeOptions {
  bool for_gpus = false;
  bool has_one_microbatch = false;
  ScatteredSums scattered;
};

// `tasks` are all that one device runs, but for its buckets. No storage has been placed yet.
void MergeKernels(std::deque<DraftTask>& tasks, Storages& storages, const MergeOptions& options);

// Whether it is a program that computes the same for an element in any shape.
bool IsPlaceless(const DraftKernel& kernel);

// The parts of MergeKernels, in order.

// A program that casts a tensor to 8 bits also finds its largest size.
void MergePeaks(KernelList& kernels);
// A sum that only one task adds to, once a step, is not cleared: its first kernel overwrites it.
// It gives where they begin.
std::set<Address> OverwriteSums(std::deque<DraftTask>& tasks, Storages& storages);
// Where a program only adds to a product or to a norm's gradient, that kernel adds instead.
void FoldSums(KernelList& kernels);
// A program computes what it read from other programs, such as the parts of a concatenation.
void InlinePrograms(KernelList& kernels);
// Programs that read the same tensor become one.
void MergeSiblingPrograms(KernelList& kernels);
// Attention writes a result where a copy would have put it.
void RedirectAttention(KernelList& kernels);
// The gradient of a norm's input also sums those of its scale and bias.
void MergeNormGradients(KernelList& kernels);
// One kernel sums the squares of neighbouring tensors.
void MergeSumsOfSquares(KernelList& kernels);
// One program updates, or clears, neighbouring tensors.
void MergeUpdates(KernelList& kernels);
// A pass makes the result of a norm or a program again if it has the inputs, so that is not saved.
void RemakeCheapValues(std::deque<DraftTask>& tasks, Storages& storages);
// A bfloat16 matrix of a product gets gaps that align its rows, which tensor cores need.
void AlignRows(std::deque<DraftTask>& tasks, Storages& storages);
// The gradient of logits that nothing reads later takes their memory, often a step's largest
// tensor. The logits are then written twice, which the other parts do not expect.
void OverwriteLogits(std::deque<DraftTask>& tasks, Storages& storages);
// Logits that do not outlast their task are made and used that many rows at a time.
void CutLogits(KernelList& kernels, int64_t block_rows);
// Activations lie in those of the overwritten sums that are written only after their last use, and
// where these will be scattered to.
void SaveInGradients(const std::deque<DraftTask>& tasks, const std::set<Address>& overwritten,
                     const ScatteredSums& scattered, Storages& storages);

}  // namespace pipeshard
