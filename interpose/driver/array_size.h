// Estimates the memory that a CUDA array (a texture or surface) takes. The driver doesn't report
// that, so the estimate is the size of the array's texels, without any padding.
#pragma once

#include <algorithm>

#include "interpose/driver/cuda_abi.h"
#include "pools/base/sizes.h"

namespace spillway {

/// Returns the bits for each texel, as an average for block-compressed and subsampled formats.
inline size_t bits_in_texel(CUarray_format format, size_t channels) {
  switch (format) {
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT:
      return 32 * channels;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF:
    case CU_AD_FORMAT_UNORM_INT16X1 ... CU_AD_FORMAT_UNORM_INT16X4:
    case CU_AD_FORMAT_SNORM_INT16X1 ... CU_AD_FORMAT_SNORM_INT16X4:
    case CU_AD_FORMAT_Y210:
    case CU_AD_FORMAT_Y216:
    case CU_AD_FORMAT_Y416:
    case CU_AD_FORMAT_Y444_PLANAR10:
    case CU_AD_FORMAT_YUV444_16bit_SemiPlanar:
      return 16 * channels;
    case CU_AD_FORMAT_BC1_UNORM ... CU_AD_FORMAT_BC1_UNORM_SRGB:
    case CU_AD_FORMAT_BC4_UNORM ... CU_AD_FORMAT_BC4_SNORM:
      return 4;
    case CU_AD_FORMAT_BC2_UNORM ... CU_AD_FORMAT_BC3_UNORM_SRGB:
    case CU_AD_FORMAT_BC5_UNORM ... CU_AD_FORMAT_BC7_UNORM_SRGB:
      return 8;
    case CU_AD_FORMAT_NV12:
      return 12;
    case CU_AD_FORMAT_NV16:
      return 16;
    case CU_AD_FORMAT_P010:
    case CU_AD_FORMAT_P016:
      return 24;
    case CU_AD_FORMAT_P210:
    case CU_AD_FORMAT_P216:
    case CU_AD_FORMAT_Y410:
      return 32;
    default:
      return 8 * channels;
  }
}

/// Returns the estimated bytes over all mipmap levels. A sparse or deferred-mapping array has no
/// memory of its own, and gives 0.
inline size_t array_size(const CUDA_ARRAY3D_DESCRIPTOR& array, unsigned mipmap_levels = 1) {
  if ((array.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) != 0) return 0;
  // In a layered array or a cubemap, `Depth` counts layers or faces, so it doesn't halve from one
  // mipmap level to the next.
  const bool is_volume = (array.Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP)) == 0;
  const auto at_level = [](size_t length, unsigned level) {
    return std::max<size_t>(length >> level, 1);
  };
  const size_t longest = std::max({array.Width, array.Height, is_volume ? array.Depth : 0});
  size_t texels = 0;
  for (unsigned level = 0; level < std::max(mipmap_levels, 1U) && longest >> level > 0; ++level) {
    texels += at_level(array.Width, level) * at_level(array.Height, level) *
              at_level(array.Depth, is_volume ? level : 0);
  }
  return texels * bits_in_texel(array.Format, array.NumChannels) / 8;
}

}  // namespace spillway
