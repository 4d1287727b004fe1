// The ops of image_ops.h for volumes too, [batch, channels, depth, height, width], which they take
// as stacks of planes. Other ranks go to those ops as they are.
#pragma once

#include "pipeshard/compiler/image_ops.h"

namespace pipeshard {

Value ConvolutionOfAnyRank(Value x, Value weight, const ConvolutionOptions& options);
Value TransposedConvolutionOfAnyRank(Value x, Value weight, const ConvolutionOptions& options,
                                     const Shape& output_padding);
Value PoolOfAnyRank(decltype(MaxPool)* pool, Value x, const Shape& window,
                    const PoolingOptions& options);

}  // namespace pipeshard
