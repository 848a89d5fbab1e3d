// The steps that are about virtual memory.
#include "tests/differential/program.h"

namespace {

constexpr size_t granule = size_t{2} << 20;

}  // namespace

/// One or two handles lie side by side, and each is released once it is mapped.
bool Program::create_and_map(Block& block) {
  const auto device = static_cast<CUdevice>(block.owner % 2);
  const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                       .location = {CU_MEM_LOCATION_TYPE_DEVICE, device}};
  const std::array sizes{(1 + below(2)) * granule, below(2) * granule};
  block.reserved = sizes[0] + sizes[1];
  block.size = block.reserved - below(granule);
  CALL(cuMemAddressReserve, &block.base, block.reserved, 0, 0, 0);
  CUdeviceptr end = block.base;
  for (const size_t size : sizes) {
    CUmemGenericAllocationHandle handle = 0;
    if (below(8) == 0) CALL(cuMemCreate, &handle, size + 1, &properties, 0);
    if (!CALL(cuMemCreate, &handle, size, &properties, 0)) continue;
    if (below(8) == 0) CALL(cuMemMap, end, size / 2, 0, handle, 0);
    CALL(cuMemMap, end, size, 0, handle, 0);
    CALL(cuMemRelease, handle);
    end += size;
  }
  for (const CUdevice each : {0, 1}) {
    const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, each},
                                 CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CALL(cuMemSetAccess, block.base, block.reserved, &access, 1);
  }
  return true;
}

void Program::query_mapping(Block& block) {
  const CUdeviceptr inside = block.base + below(block.reserved);
  CUdeviceptr base = 0;
  size_t size = 0;
  if (CALL(cuMemGetAddressRange_v2, &base, &size, inside)) seen_.see(inside - base, size);
  for (const auto attribute :
       {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_IS_MANAGED}) {
    std::uint64_t value = 0;
    CALL(cuPointerGetAttribute, &value, attribute, inside);
    seen_.see(value);
  }
  CUmemGenericAllocationHandle handle = 0;
  CUmemAllocationProp properties{};
  CALL(cuMemRetainAllocationHandle, &handle, reinterpret_cast<void*>(inside));
  CALL(cuMemGetAllocationPropertiesFromHandle, &properties, handle);
  seen_.see(properties.location.type, properties.location.id);
  CALL(cuMemRelease, handle);
  CALL(cuMemUnmap, base + granule / 2, size);
  if (size > granule) CALL(cuMemUnmap, base, granule);
}

/// The block's work must have ended, as an unmap waits for nothing.
void Program::unmap(const Block& block) {
  CALL(cuMemUnmap, block.base, block.reserved);
  CALL(cuMemAddressFree, block.base, block.reserved);
}
