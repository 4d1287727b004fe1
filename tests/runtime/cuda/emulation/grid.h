// Runs a grid of CUDA threads on the host. The blocks run one by one on the calling thread, and a
// block's threads take turns in an order that varies.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

inline thread_local uint3 threadIdx;
inline thread_local uint3 blockIdx;
inline thread_local uint3 blockDim;
inline thread_local uint3 gridDim;

namespace pipeshard::standin {

inline constexpr unsigned kLanes = 32;

// Calls `thread` for each of the grid's threads. It ends at a barrier that only some of its threads
// reach, and returns how many are stuck; otherwise 0.
unsigned RunGrid(dim3 grid, dim3 block, const std::function<void()>& thread);

// Checks CUDA's limits, and puts that on the stream. Stuck threads are a violation.
cudaError_t EnqueueGrid(dim3 grid, dim3 block, cudaStream_t stream, std::function<void()> thread);

// The running thread's number in its block.
unsigned ThreadNumber();

// The last thread to come to a meeting calls this, before any goes on. It gets what each brought,
// by lane or by thread; null for a lane that takes no part.
using Completion = void (*)(void* const* brought, unsigned count);

// `line` tells one barrier in the source from another.
void MeetInBlock(int line, void* brought = nullptr, Completion complete = nullptr);
void MeetInWarp(unsigned mask, void* brought = nullptr, Completion complete = nullptr);

}  // namespace pipeshard::standin
