#pragma once

#include "pipeshard/compiler/lowering/storage.h"

namespace pipeshard {

// Where a product is only read by the next kernel, which only adds a bias, the product adds it
// instead. Every task that could read the product must have been written.
void FoldBiasesIntoProducts(DraftTask& task, Storages& storages);

}  // namespace pipeshard
