// How long kernels take on a described device. The search and the simulator both ask here.
// Collectives are priced in link_cost.h.
#pragma once

#include <cstdint>
#include <vector>

#include "pipeshard/base/dtype.h"
#include "pipeshard/mesh/cluster.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

// `batch` products [rows,depth] x [depth,columns].
struct ProductShape {
  double batch = 1;
  double rows = 1;
  double columns = 1;
  double depth = 1;
};

// The flops that the device could do in the time of the product: small and thin ones waste some.
double PaddedFlops(const ProductShape& product, const DeviceSpec& device);

// The same for a routed product, with one of the batch for each expert.
double RoutedFlops(ProductShape each, DType operands, const DeviceSpec& device);

// What a function takes for one element, in additions.
double OperationsOf(proto::Function function);

// What a kernel asks of a device.
struct KernelWork {
  double flops = 0;                  // At the rate of large products
  DType operands = DType::kFloat32;  // of this type.
  double operations = 0;             // Pointwise ones.
  double bytes = 0;                  // Read or written,
  double cached_bytes = 0;           // of which these are in the cache.
};

// Of a product with these operands, the type whose rate it has.
DType ProductType(DType a, DType b);
double FlopsPerSecond(DType operands, const DeviceSpec& device);

// With nothing in the cache.
KernelWork WorkOf(const proto::Kernel& kernel, const DeviceSpec& device);

// Two for each multiply-add of a product, a convolution or attention. Causal attention counts half,
// and its gradient twice as much as itself.
double UsefulFlops(const proto::Kernel& kernel);

// Without the time to start the kernel.
double SecondsOf(const KernelWork& work, const DeviceSpec& device);

// Of a tensor, how much is still in the cache once `distance` bytes have been touched.
double CachedShare(const DeviceSpec& device, double distance);

struct KernelSeconds {
  double all() const { return products + attention + others; }
  void Add(const KernelSeconds& other, double times) {
    products += times * other.products;
    attention += times * other.attention;
    others += times * other.others;
  }

  double products = 0;  // And convolutions.
  double attention = 0;
  double others = 0;
};

// Of all but the task's collectives. A step comes back to the device's memory after `arena_bytes`,
// which tells how much of it the task finds in the cache. `each` gets the seconds of every kernel.
KernelSeconds ComputeSeconds(const proto::Task& task, const DeviceSpec& device, int64_t arena_bytes,
                             std::vector<double>* each = nullptr);

// That a view touches. A repeated element counts once.
double BytesOf(const proto::View& view);

}  // namespace pipeshard
