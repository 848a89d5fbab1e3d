// Allocating and freeing. Wrong calls, and pointers that aren't ours, get the driver's own answer.
#include "interpose/hooks/hook.h"
#include "interpose/this_thread.h"

using namespace spillway;

namespace {

/// `leave_to_driver` makes the program's own call.
template <class Call>
CUresult free_block(CUdeviceptr pointer, Call leave_to_driver) {
  return guarded([&] {
    this_thread.catch_up();
    std::optional<Status> status;
    any_device([&](Device& device) {
      status = device.allocator().free(pointer);
      return status.has_value();
    });
    return status ? to_result(*status) : leave_to_driver();
  });
}

/// The pitch that the driver would choose, or 0 for a request that it should judge itself.
size_t pitch_for(const Device& device, size_t width, size_t height, unsigned element_size) {
  const auto alignment = static_cast<size_t>(
      device_attribute(device.ordinal(), CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT));
  if (element_size != 4 && element_size != 8 && element_size != 16) return 0;
  if (alignment == 0 || height == 0 || width > sizing::largest_request) return 0;
  const size_t pitch = round_up(width, alignment);
  return pitch <= sizing::largest_request / height ? pitch : 0;
}

}  // namespace

SPILLWAY_EXPORT CUresult cuMemAlloc_v2(CUdeviceptr* dptr, size_t bytesize) {
  return guarded([&] {
    const bool servable = dptr != nullptr && bytesize > 0 && bytesize <= sizing::largest_request;
    const Route* route = servable ? this_thread.route() : nullptr;
    if (route == nullptr) return driver().cuMemAlloc_v2(dptr, bytesize);
    return route->context->allocate(*route->stream, bytesize, *dptr);
  });
}

SPILLWAY_EXPORT CUresult cuMemAllocPitch_v2(CUdeviceptr* dptr, size_t* pPitch, size_t WidthInBytes,
                                            size_t Height, unsigned int ElementSizeBytes) {
  return guarded([&] {
    const Route* route = dptr != nullptr && pPitch != nullptr ? this_thread.route() : nullptr;
    const size_t pitch = route == nullptr ? 0
                                          : pitch_for(route->context->device(), WidthInBytes,
                                                      Height, ElementSizeBytes);
    if (pitch == 0) {
      return driver().cuMemAllocPitch_v2(dptr, pPitch, WidthInBytes, Height, ElementSizeBytes);
    }
    const CUresult result = route->context->allocate(*route->stream, pitch * Height, *dptr);
    if (result == CUDA_SUCCESS) *pPitch = pitch;
    return result;
  });
}

SPILLWAY_EXPORT CUresult cuMemFree_v2(CUdeviceptr dptr) {
  return free_block(dptr, [&] { return driver().cuMemFree_v2(dptr); });
}

// These may be given a block from `cuMemAlloc`, and the driver would free the page around it.
// A pooled block is freed as by `cuMemFree`.

SPILLWAY_EXPORT CUresult cuMemFreeAsync(CUdeviceptr dptr, CUstream hStream) {
  return free_block(dptr, [&] { return driver().cuMemFreeAsync(dptr, hStream); });
}

SPILLWAY_EXPORT CUresult cuMemFreeAsync_ptsz(CUdeviceptr dptr, CUstream hStream) {
  return free_block(dptr, [&] { return driver().cuMemFreeAsync_ptsz(dptr, hStream); });
}
