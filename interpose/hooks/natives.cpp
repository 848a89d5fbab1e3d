// Async, managed, array and virtual-memory allocations: the driver makes them, and we count them.
#include "interpose/driver/array_size.h"
#include "interpose/hooks/hook.h"
#include "interpose/hooks/out_of_memory.h"
#include "interpose/locate.h"
#include "interpose/this_thread.h"

using namespace spillway;
using Hold = NativeAllocations::Hold;

namespace {

/// Runs `count` after a call that succeeded. The program has its memory whether or not that works.
CUresult counted(CUresult result, auto count) {
  if (Library* library = Library::running(); library != nullptr && result == CUDA_SUCCESS) {
    guarded([&] { count(*library); });
  }
  return result;
}

/// For memory that ends with the current context.
void count_in_context(Library& library, NativeAllocations::Key key, size_t bytes, bool on_device) {
  const Current* current = this_thread.current();
  if (current == nullptr) return;
  library.natives().add(key, current->context->device(),
                        {current->stream, bytes, on_device, library.call_sites().here()},
                        current->context->cuda().handle());
}

/// A pool can be of another device than the stream, or of the host.
std::optional<CUdevice> device_holding(CUdeviceptr pointer) {
  std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  unsigned type = 0;
  CUdevice device = 0;
  std::array<void*, 2> answers{&type, &device};
  retry_once(driver().cuPointerGetAttributes, 2, attributes.data(), answers.data(), pointer);
  return type == CU_MEMORYTYPE_DEVICE ? std::optional(device) : std::nullopt;
}

CUresult allocate_in_stream(const auto& real, CUdeviceptr* pointer, size_t bytes, auto... rest) {
  CUstream stream = real.stream(std::get<CUstream>(std::tuple(rest...)));
  const auto find_device = [&] { return device_of(context_of(stream)); };
  return counted(
      make_room_for(find_device, bytes, real, pointer, bytes, rest...), [&](Library& library) {
        if (is_capturing(stream)) return;  // It is a node of a graph, and no memory yet.
        const std::optional<CUdevice> ordinal = device_holding(*pointer);
        Device* device = ordinal ? library.registry().device_for(*ordinal) : nullptr;
        if (device == nullptr) return;
        const NativeAllocations::Key key{Hold::pointer, *pointer};
        NativeBlock block{.bytes = bytes, .site = library.call_sites().here()};
        if (stream == CU_STREAM_PER_THREAD) {
          block.stream = &this_thread.stream_on(*device);
          library.natives().add(key, *device, block, nullptr);
        } else {
          library.natives().add_in_stream(key, *device, block, stream, context_of(stream));
        }
      });
}

CUresult allocate_managed(const auto& real, CUdeviceptr* pointer, size_t bytes, unsigned flags) {
  return counted(make_room_here_for(real, pointer, bytes, flags), [&](Library& library) {
    count_in_context(library, {Hold::pointer, *pointer}, bytes, false);
  });
}

CUDA_ARRAY3D_DESCRIPTOR in_3d(const CUDA_ARRAY3D_DESCRIPTOR& array) { return array; }
CUDA_ARRAY3D_DESCRIPTOR in_3d(const CUDA_ARRAY_DESCRIPTOR& array) {
  return {array.Width, array.Height, 0, array.Format, array.NumChannels, 0};
}

CUresult create_array(const auto& real, auto* array, const auto* shape, auto... levels) {
  return counted(make_room_here_for(real, array, shape, levels...), [&](Library& library) {
    count_in_context(library, {Hold::array, reinterpret_cast<Address>(*array)},
                     array_size(in_3d(*shape), levels...), true);
  });
}

CUresult destroy_array(Library& library, const auto& real, auto array) {
  return library.natives().release({Hold::array, reinterpret_cast<Address>(array)}, 1,
                                   [&] { return real(array); });
}

CUresult create_physical(const auto& real, CUmemGenericAllocationHandle* handle, size_t bytes,
                         const CUmemAllocationProp* properties, unsigned long long flags) {
  if (properties == nullptr || properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
    return real(handle, bytes, properties, flags);
  }
  const CUdevice ordinal = properties->location.id;
  const CUresult result =
      make_room_for([ordinal] { return ordinal; }, bytes, real, handle, bytes, properties, flags);
  return counted(result, [&](Library& library) {
    if (Device* device = library.registry().device_for(ordinal)) {
      library.natives().add(
          {Hold::handle, *handle}, *device,
          {&this_thread.stream_on(*device), bytes, true, library.call_sites().here()}, nullptr);
    }
  });
}

CUresult retain_physical(const auto& real, CUmemGenericAllocationHandle* handle, void* address) {
  // Libraries ask this to tell virtual memory from `cuMemAlloc`'s, and a granule isn't theirs.
  if (locate(reinterpret_cast<Address>(address)))
    address = reinterpret_cast<void*>(invalid_address);
  return counted(real(handle, address), [&](Library& library) {
    library.natives().share({Hold::mapping, reinterpret_cast<Address>(address)},
                            {Hold::handle, *handle});
  });
}

CUresult release_physical(Library& library, const auto& real, CUmemGenericAllocationHandle handle) {
  return library.natives().release({Hold::handle, handle}, 1, [&] { return real(handle); });
}

CUresult map(const auto& real, CUdeviceptr address, size_t bytes, size_t offset,
             CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return counted(real(address, bytes, offset, handle, flags), [&](Library& library) {
    library.natives().share({Hold::handle, handle}, {Hold::mapping, address}, bytes);
  });
}

CUresult unmap(Library& library, const auto& real, CUdeviceptr address, size_t bytes) {
  return library.natives().release({Hold::mapping, address}, bytes,
                                   [&] { return real(address, bytes); });
}

}  // namespace

SPILLWAY_HOOK(cuMemAllocAsync, allocate_in_stream);
SPILLWAY_HOOK(cuMemAllocAsync_ptsz, allocate_in_stream);
SPILLWAY_HOOK(cuMemAllocFromPoolAsync, allocate_in_stream);
SPILLWAY_HOOK(cuMemAllocFromPoolAsync_ptsz, allocate_in_stream);
SPILLWAY_HOOK(cuMemAllocManaged, allocate_managed);
SPILLWAY_HOOK(cuArrayCreate_v2, create_array);
SPILLWAY_HOOK(cuArray3DCreate_v2, create_array);
SPILLWAY_HOOK(cuMipmappedArrayCreate, create_array);
SPILLWAY_HOOK(cuArrayDestroy, WITH_LIBRARY(destroy_array));
SPILLWAY_HOOK(cuMipmappedArrayDestroy, WITH_LIBRARY(destroy_array));
SPILLWAY_HOOK(cuMemCreate, create_physical);
SPILLWAY_HOOK(cuMemRetainAllocationHandle, retain_physical);
SPILLWAY_HOOK(cuMemRelease, WITH_LIBRARY(release_physical));
SPILLWAY_HOOK(cuMemMap, map);
SPILLWAY_HOOK(cuMemUnmap, WITH_LIBRARY(unmap));
