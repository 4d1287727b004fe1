#include "pipeshard/plan/query/memory_regions.h"

#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {

MemoryRegions RegionsOf(const proto::Mesh& mesh, const proto::Mesh& first) {
  MemoryRegions regions;
  int64_t shared = std::ssize(StateBufferSizes(first));
  for (const proto::Buffer& buffer : mesh.buffers()) {
    const bool is_shared = buffer.kind() == proto::Buffer::STATE && shared-- > 0;
    int64_t& end = is_shared ? regions.state_bytes : regions.scratch_offset;
    regions.buffers.push_back({!is_shared, end});
    end += RoundUp(buffer.bytes(), kBufferAlignment);
  }
  return regions;
}

std::vector<int64_t> StateBufferSizes(const proto::Mesh& mesh) {
  std::vector<int64_t> sizes;
  for (const proto::Buffer& buffer : mesh.buffers()) {
    if (buffer.kind() == proto::Buffer::STATE) sizes.push_back(buffer.bytes());
  }
  return sizes;
}

}  // namespace pipeshard
