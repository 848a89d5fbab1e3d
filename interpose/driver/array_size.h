// How large a CUDA array is. The driver doesn't say, so this is its texels without any padding.
#pragma once

#include "interpose/driver/cuda_abi.h"
#include "pools/base/sizes.h"

namespace spillway {

/// 0 for an array that has no memory of its own.
size_t array_size(const CUDA_ARRAY3D_DESCRIPTOR& array, unsigned mipmap_levels = 1);

}  // namespace spillway
