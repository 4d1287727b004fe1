// Each family of kernels takes PrepareCudaKernel's arguments. Its outputs may be empty.
#pragma once

#include "pipeshard/runtime/cuda/kernels/kernel.h"

namespace pipeshard::cuda {

using Family = Prepared(const proto::Kernel& kernel, const MeshPlace& place,
                        KernelContext& context);

Family PrepareElementwise;
Family PrepareTakeTile;
Family PrepareMatMul;
Family PrepareReduce;
Family PrepareScan;
Family PrepareSort;
Family PrepareListTokens;
Family PrepareGather;
Family PrepareScatterAdd;
// The rest include their gradients.
Family PrepareRoutedProduct;
Family PrepareNorm;
Family PrepareSoftmax;  // And log_sum_exp.
Family PrepareCrossEntropy;
Family PrepareAttention;
Family PrepareConvolution;
Family PreparePooling;

// It multiplies dead rows and terms too.
Prepared PrepareWholeProduct(const proto::Kernel& kernel, KernelContext& context);

}  // namespace pipeshard::cuda
