#include "pipeshard/runtime/cuda/copier.h"

#include <algorithm>

#include "pipeshard/runtime/cuda/driver/check.h"

namespace pipeshard::cuda {
namespace {

constexpr int64_t kLeastBufferBytes = int64_t{4} << 10;
constexpr int64_t kMostBufferBytes = int64_t{4} << 20;

}  // namespace

absl::StatusOr<std::unique_ptr<Copier>> Copier::Create(Resources& resources, int64_t most_bytes) {
  const int64_t bytes = std::clamp(most_bytes, kLeastBufferBytes, kMostBufferBytes);
  std::unique_ptr<Copier> copier(new Copier(resources, bytes));
  ASSIGN_OR_RETURN(copier->stream_, resources.CreateStream(/*urgent=*/false));
  for (Buffer& buffer : copier->buffers_) {
    ASSIGN_OR_RETURN(buffer.data, resources.AllocatePinned(bytes));
    ASSIGN_OR_RETURN(buffer.copied, resources.CreateEvent());
  }
  return copier;
}

absl::Status Copier::Clear(std::byte* target, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(resources_.MakeCurrent());
  is_writing_ = true;
  if (bytes > 0) CUDA_TRY(cudaMemsetAsync, target, 0, bytes, stream_);
  return absl::OkStatus();
}

absl::Status Copier::In(absl::Span<const std::byte> host, std::byte* target) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(resources_.MakeCurrent());
  is_writing_ = true;
  while (!host.empty()) {
    if (filled_ == buffer_bytes_) RETURN_IF_ERROR(TurnBuffers());
    const size_t bytes = std::min(host.size(), buffer_bytes_ - filled_);
    std::byte* const staged = buffers_[0].data + filled_;
    std::copy_n(host.data(), bytes, staged);
    CUDA_TRY(cudaMemcpyAsync, target, staged, bytes, cudaMemcpyHostToDevice, stream_);
    filled_ += bytes;
    target += bytes;
    host.remove_prefix(bytes);
  }
  return absl::OkStatus();
}

absl::Status Copier::Within(const std::byte* source, std::byte* target, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(resources_.MakeCurrent());
  is_writing_ = true;
  if (bytes > 0)
    CUDA_TRY(cudaMemcpyAsync, target, source, bytes, cudaMemcpyDeviceToDevice, stream_);
  return absl::OkStatus();
}

absl::Status Copier::Flush() {
  const std::lock_guard lock(mutex_);
  return FlushLocked();
}

absl::Status Copier::Out(const std::byte* source, absl::Span<std::byte> host) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(FlushLocked());
  absl::Span<std::byte> arriving;  // What the second buffer is getting.
  while (!host.empty() || !arriving.empty()) {
    const absl::Span<std::byte> next = host.subspan(0, buffer_bytes_);
    if (!next.empty()) {
      CUDA_TRY(cudaMemcpyAsync, buffers_[0].data, source, next.size(), cudaMemcpyDeviceToHost,
               stream_);
      CUDA_TRY(cudaEventRecord, buffers_[0].copied, stream_);
    }
    if (!arriving.empty()) {
      CUDA_TRY(cudaEventSynchronize, buffers_[1].copied);
      std::copy_n(buffers_[1].data, arriving.size(), arriving.data());
    }
    std::swap(buffers_[0], buffers_[1]);
    arriving = next;
    source += next.size();
    host.remove_prefix(next.size());
  }
  return absl::OkStatus();
}

absl::Status Copier::TurnBuffers() {
  CUDA_TRY(cudaEventRecord, buffers_[0].copied, stream_);
  std::swap(buffers_[0], buffers_[1]);
  CUDA_TRY(cudaEventSynchronize, buffers_[0].copied);
  filled_ = 0;
  return absl::OkStatus();
}

absl::Status Copier::FlushLocked() {
  RETURN_IF_ERROR(resources_.MakeCurrent());
  if (is_writing_) CUDA_TRY(cudaStreamSynchronize, stream_);
  is_writing_ = false;
  filled_ = 0;
  return absl::OkStatus();
}

}  // namespace pipeshard::cuda
