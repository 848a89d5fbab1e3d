// Virtual-memory management and arrays. Physical memory only takes room: each mapping has bytes of
// its own, and an array has none.
#include <sys/mman.h>

#include <algorithm>

#include "tests/sim/memory.h"
#include "tests/sim/work.h"

using namespace sim;

namespace {

using Handle = CUmemGenericAllocationHandle;

/// One entry for each reference.
std::multimap<Handle, std::shared_ptr<Mapping>>& handles() {
  static auto* all = new std::multimap<Handle, std::shared_ptr<Mapping>>;
  return *all;
}

Handle add_reference(const std::shared_ptr<Mapping>& physical) {
  return handles().emplace(reinterpret_cast<Handle>(physical.get()), physical)->first;
}

auto find_handle(Handle handle) {
  const auto found = handles().find(handle);
  require(found != handles().end());
  return found;
}

Allocation& mapped_at(CUdeviceptr address) {
  Allocation* allocation = allocation_around(address);
  require(allocation != nullptr && allocation->kind == Allocation::Kind::mapped);
  return *allocation;
}

Gaps& reservations() {
  static auto* all = new Gaps;
  return *all;
}

/// The bytes are lost, and work that still uses them crashes.
void close_range(CUdeviceptr base, size_t size) {
  require(mmap(bytes_at(base), size, PROT_NONE,
               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0) != MAP_FAILED,
          CUDA_ERROR_OUT_OF_MEMORY);
}

bool holds_no_mapping(CUdeviceptr base, size_t size) {
  return allocation_around(base) == nullptr &&
         allocations().lower_bound(base) == allocations().lower_bound(base + size);
}

/// The range must be made of whole mappings.
std::vector<Allocation*> mappings_in(CUdeviceptr base, size_t size) {
  std::vector<Allocation*> mappings;
  for (CUdeviceptr at = base; at < base + size; at += mappings.back()->size) {
    mappings.push_back(&mapped_at(at));
    require(mappings.back()->base == at && at + mappings.back()->size <= base + size);
  }
  return mappings;
}

/// Every channel takes four bytes here.
template <class Array>
void create_array(Array* array, size_t width, size_t height, size_t depth, unsigned channels) {
  const size_t texels = width * std::max<size_t>(height, 1) * std::max<size_t>(depth, 1);
  *array =
      reinterpret_cast<Array>(allocate_now(array, texels * channels * 4, Allocation::Kind::device));
}

void destroy_array(const void* array) {
  require(array != nullptr);
  free_now(reinterpret_cast<CUdeviceptr>(array), false);
}

}  // namespace

SIM_CALL(cuMemCreate, 10020,
         (Handle * handle, size_t size, const CUmemAllocationProp* properties,
          unsigned long long /*flags*/),
         {
           require(handle != nullptr && properties != nullptr && size > 0 && size % granule == 0);
           require(properties->allocFlags.usage == 0 || machine().has("decompress"));
           *handle = add_reference(map_on_device(properties->location.id, size));
         });

SIM_CALL(cuMemRelease, 10020, (Handle handle), { handles().erase(find_handle(handle)); });

SIM_CALL(cuMemRetainAllocationHandle, 11000, (Handle * handle, void* address),
         { *handle = add_reference(mapped_at(reinterpret_cast<CUdeviceptr>(address)).mapping); });

SIM_CALL(cuMemAddressReserve, 10020,
         (CUdeviceptr * base, size_t size, size_t /*alignment*/, CUdeviceptr /*wish*/,
          unsigned long long /*flags*/),
         {
           *base = map_granules(size);
           close_range(*base, size);
           reservations()[*base] = size;
         });

SIM_CALL(cuMemAddressFree, 10020, (CUdeviceptr base, size_t size), {
  require(reservations().contains(base) && reservations()[base] == size &&
          holds_no_mapping(base, size));
  reservations().erase(base);
  munmap(bytes_at(base), size);
});

SIM_CALL(cuMemGetAllocationGranularity, 10020,
         (size_t * bytes, const CUmemAllocationProp* /*properties*/,
          CUmemAllocationGranularity_flags /*which*/),
         { *bytes = machine().has("coarse-mappings") ? 8 * granule : granule; });

SIM_CALL(cuMemSetAccess, 10020,
         (CUdeviceptr base, size_t size, const CUmemAccessDesc* access, size_t count), {
           for (Allocation* mapping : mappings_in(base, size))
             set_access(mapping->access, {access, count});
           require(mprotect(bytes_at(base), size, PROT_READ | PROT_WRITE) == 0,
                   CUDA_ERROR_OUT_OF_MEMORY);
         });

SIM_CALL(cuMemMap, 10020,
         (CUdeviceptr base, size_t size, size_t offset, Handle handle,
          unsigned long long /*flags*/),
         {
           const std::shared_ptr<Mapping>& physical = find_handle(handle)->second;
           require(offset == 0 && size == physical->size && holds_no_mapping(base, size));
           const auto above = reservations().upper_bound(base);
           require(base % granule == 0 && above != reservations().begin() &&
                   base + size <= std::prev(above)->first + std::prev(above)->second);
           allocations()[base] = {
               .base = base,
               .size = size,
               .kind = Allocation::Kind::mapped,
               .mapping = physical,
               .id = new_allocation_id(),
               .device = static_cast<CUdevice>(physical->charged - machine().devices.data())};
         });

// It waits for nothing.
SIM_CALL(cuMemUnmap, 10020, (CUdeviceptr base, size_t size), {
  for (const Allocation* mapping : mappings_in(base, size)) deallocate(mapping->base, mapping->id);
  close_range(base, size);
});

SIM_CALL(cuArrayCreate_v2, 3020, (CUarray * array, const CUDA_ARRAY_DESCRIPTOR* shape),
         { create_array(array, shape->Width, shape->Height, 0, shape->NumChannels); });
SIM_CALL(cuArray3DCreate_v2, 3020, (CUarray * array, const CUDA_ARRAY3D_DESCRIPTOR* shape),
         { create_array(array, shape->Width, shape->Height, shape->Depth, shape->NumChannels); });
SIM_CALL(cuMipmappedArrayCreate, 5000,
         (CUmipmappedArray * array, const CUDA_ARRAY3D_DESCRIPTOR* shape, unsigned /*levels*/),
         { create_array(array, shape->Width, shape->Height, shape->Depth, shape->NumChannels); });
SIM_CALL(cuArrayDestroy, 2000, (CUarray array), { destroy_array(array); });
SIM_CALL(cuMipmappedArrayDestroy, 5000, (CUmipmappedArray array), { destroy_array(array); });
