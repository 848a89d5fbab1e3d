// Hooks for the virtual memory management API: `cuMemCreate`, and the calls that take its handles
// or their mappings.
//
// A request that doesn't fit on the device gets a handle in host memory, or is split into a device
// handle and a host handle. These hooks hide that from the program. See physical_memory.h.
#include "interpose/hooks/cuda/budgeted_call.h"
#include "interpose/native/handle_source.h"
#include "interpose/process/locate.h"

using namespace spillway;
using Memory = PhysicalMemory::Memory;
using Run = PhysicalMemory::Run;

namespace {

/// Creates `memory` through the allocator's slow path, which may put some or all of it on the host.
CUresult create_in_budget(Library& library, Device& device, PhysicalAllocation& memory,
                          unsigned long long flags) {
  CallStack stack;
  const HandleSource::Circumstances request{
      .flags = flags,
      .has_context = context_on(device) != nullptr,
      .is_pytorch = library.callers().identify(stack).caller == Caller::pytorch,
      .may_be_exported = library.physical().has_exported};
  HandleSource source(memory, request, device.host_handles(), library.registry().host_budget(),
                      library.physical());
  NativeBlock block{&this_thread.account_on(device), memory.bytes, Call::physical};
  const Outcome outcome = allocate_in_budget(library, device, source, block, stack);
  if (outcome.status == Status::ok) memory.counted = {device.allocator(), block};
  return to_result(outcome.status);
}

CUresult create(Library& library, const auto& real, Handle* handle, size_t bytes,
                const CUmemAllocationProp* properties, unsigned long long flags) {
  const bool is_for_device = handle != nullptr && properties != nullptr && bytes > 0 &&
                             bytes <= sizing::largest_request && !must_bypass_budget() &&
                             properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE;
  Device* device = is_for_device ? library.registry().device_for(properties->location.id) : nullptr;
  if (device == nullptr) return real(handle, bytes, properties, flags);

  if (device->placement() == Placement::use) {
    WARN_ONCE(
        "memory from cuMemCreate can't move between the device and the host, so SPILLWAY_PLACEMENT "
        "has no effect on it; under PyTorch, turn off expandable_segments to let tensors move");
  }
  library.callers().note_possible_arena();
  const auto memory = std::make_shared<PhysicalAllocation>(bytes, *properties);
  CUresult result = CUDA_ERROR_OUT_OF_MEMORY;
  if (goes_straight_to_driver(library, *device)) {
    result = on_success(real(&memory->handle, bytes, properties, flags), [&](Library& /*library*/) {
      memory->counted = CountedBlock::count(
          device->allocator(),
          {&this_thread.account_on(*device), bytes, Call::physical, library.call_sites().here()});
    });
  }
  if (result == CUDA_ERROR_OUT_OF_MEMORY)
    result = create_in_budget(library, *device, *memory, flags);
  if (result != CUDA_SUCCESS) return result;
  result = guarded([&] { library.physical().add_handle(memory); });
  result == CUDA_SUCCESS ? void(*handle = memory->handle)
                         : void(retry_once(driver().cuMemRelease, memory->handle));
  return result;
}

CUresult retain(Library& library, const auto& real, Handle* handle, void* pointer) {
  auto address = reinterpret_cast<Address>(pointer);
  const auto [base, size, memory] = library.physical().mapping_around(address);
  // The program knows split memory by the handle of its device part, which is mapped at the base.
  if (memory != nullptr && memory->is_split()) address = base;
  // Libraries make this call to tell virtual memory from `cuMemAlloc` memory. For Spillway's own
  // blocks it must therefore fail, even if SPILLWAY_POOL=mapped has a handle behind them.
  if (locate(address)) address = invalid_address;
  const CUresult result = real(handle, reinterpret_cast<void*>(address));
  if (result == CUDA_SUCCESS && memory != nullptr) library.physical().add_handle(memory);
  return result;
}

CUresult release(Library& library, const auto& real, Handle handle) {
  return library.physical().release(handle, [&] { return real(handle); });
}

/// Maps split memory: the device part at `address`, and the host part directly after it.
CUresult map_both_parts(const auto& real, CUdeviceptr address, size_t bytes, size_t offset,
                        const PhysicalAllocation& memory, unsigned long long flags) {
  if (offset != 0 || bytes != memory.bytes) {
    WARN_ONCE(
        "%s can't map a part of a handle that has partly spilled to host memory; map the whole "
        "handle, at offset 0",
        real.name);
    return CUDA_ERROR_INVALID_VALUE;
  }
  const size_t first = memory.device_bytes();
  if (const CUresult result = real(address, first, 0, memory.handle, flags)) return result;
  const CUresult result = real(address + first, memory.host_bytes, 0, memory.host_part, flags);
  if (result != CUDA_SUCCESS) retry_once(driver().cuMemUnmap, address, first);
  return result;
}

/// Warns if a new mapping forms a seam, where host memory meets device memory, and this driver is
/// known to fail copies across seams.
void warn_of_seam(Library& library, const PhysicalMemory::Mapping& mapping) {
  for (const Address beside : {mapping.base - 1, mapping.base + mapping.size}) {
    const Memory other = library.physical().mapping_around(beside).memory;
    if (other == nullptr || (other->host_bytes > 0) == (mapping.memory->host_bytes > 0)) continue;
    if (library.registry().device_for(other->device())->host_handles().do_seams_fail()) {
      WARN_ONCE(
          "a cuMemCreate handle that has spilled to host memory is mapped next to a handle on the "
          "device, and this driver fails any memcpy or memset that spans both; set "
          "SPILLWAY_SPILL=off to make cuMemCreate fail instead of spilling");
    }
  }
}

/// Adds a mapping to the use log, so that reports can estimate the traffic to the host. The
/// mapping's granules never move, but some of them may lie on the host.
void watch_mapping(Library& library, const PhysicalMemory::Mapping& mapping) {
  const PhysicalAllocation& memory = *mapping.memory;
  Region region{.base = mapping.base, .size = mapping.size, .site = memory.counted.block().site};
  if (memory.host_bytes > 0) {
    region.places =
        std::make_shared<GranuleMap>(mapping.size, std::min(memory.host_bytes, mapping.size));
  }
  library.registry().device_for(memory.device())->uses().log.add_region(region);
}

CUresult map(Library& library, const auto& real, CUdeviceptr address, size_t bytes, size_t offset,
             Handle handle, unsigned long long flags) {
  FirstRefusals::note_end_of_run();
  const PhysicalMemory::Mapping mapping{address, bytes, library.physical().behind(handle)};
  const CUresult result = mapping.memory != nullptr && mapping.memory->is_split()
                              ? map_both_parts(real, address, bytes, offset, *mapping.memory, flags)
                              : real(address, bytes, offset, handle, flags);
  return on_success(result, [&](Library& /*library*/) {
    library.physical().add_mapping(mapping);
    if (mapping.memory != nullptr) watch_mapping(library, mapping);
    if (mapping.memory != nullptr && library.physical().has_spilled())
      warn_of_seam(library, mapping);
  });
}

/// Makes `call` once for each run, because drivers aren't known to accept a range of both device
/// and host memory in one call. After the first run has succeeded, a failure would leave the range
/// half done, so each later run is tried twice. An empty list stands for an invalid range.
CUresult call_for_each_run(const std::vector<Run>& runs, auto call) {
  if (runs.empty()) return CUDA_ERROR_INVALID_VALUE;
  CUresult result = call(runs.front());
  for (size_t at = 1; at < runs.size() && result == CUDA_SUCCESS; ++at) {
    result = retry_once(call, runs[at]);
  }
  return result;
}

CUresult unmap(Library& library, const auto& real, CUdeviceptr address, size_t bytes) {
  const std::vector<Run> runs = library.physical().runs_in(address, bytes);
  for (const Address base : library.physical().bases_in(address, bytes)) {
    const Memory memory = library.physical().mapping_around(base).memory;
    if (memory == nullptr) continue;
    library.registry().device_for(memory->device())->uses().log.remove_region(base, 0);
  }
  if (Tensors::any()) library.forget_cache_of_tensors(address, bytes);
  return library.physical().unmap(address, bytes, [&] {
    return call_for_each_run(runs, [&](const Run& run) { return real(run.base, run.size); });
  });
}

CUresult set_access(Library& library, const auto& real, CUdeviceptr address, size_t bytes,
                    const CUmemAccessDesc* access, size_t count) {
  return call_for_each_run(library.physical().runs_in(address, bytes),
                           [&](const Run& run) { return real(run.base, run.size, access, count); });
}

/// Reports spilled memory at the location that the program asked for. It doesn't claim GPUDirect
/// RDMA, which spilled memory lacks.
CUresult get_properties(Library& library, const auto& real, CUmemAllocationProp* properties,
                        Handle handle) {
  const CUresult result = real(properties, handle);
  const Memory memory = result == CUDA_SUCCESS ? library.physical().behind(handle) : nullptr;
  if (memory != nullptr && memory->host_bytes > 0) {
    properties->location = memory->properties.location;
    properties->allocFlags.gpuDirectRDMACapable = 0;
  }
  return result;
}

CUresult export_handle(Library& library, const auto& real, void* shareable, Handle handle,
                       CUmemAllocationHandleType type, unsigned long long flags) {
  library.physical().has_exported = true;
  const Memory memory = library.physical().behind(handle);
  if (memory != nullptr && memory->is_split()) {
    WARN_ONCE(
        "%s can't take a handle that has partly spilled to host memory; to keep a handle on the "
        "device, set SPILLWAY_SPILL=off or create the handle in a resident mode scope",
        real.name);
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  const CUresult result = real(shareable, handle, type, flags);
  if (result != CUDA_SUCCESS && memory != nullptr && memory->host_bytes > 0 &&
      (memory->properties.requestedHandleTypes & type) != 0) {
    WARN_ONCE(
        "this driver can't export a handle that has spilled to host memory (%s); set "
        "SPILLWAY_SPILL=off to make cuMemCreate fail instead of spilling",
        error_name(result).c_str());
  }
  return result;
}

/// A process that imports its own export may get its original handle back. That is one more
/// reference, which the program will release.
CUresult import_handle(const auto& real, Handle* handle, auto... rest) {
  return on_success(real(handle, rest...), [&](Library& library) {
    if (const Memory memory = library.physical().behind(*handle))
      library.physical().add_handle(memory);
  });
}

}  // namespace

SPILLWAY_HOOK(cuMemCreate, WITH_LIBRARY(create));
SPILLWAY_HOOK(cuMemRetainAllocationHandle, WITH_LIBRARY(retain));
SPILLWAY_HOOK(cuMemRelease, WITH_LIBRARY(release));
SPILLWAY_HOOK(cuMemMap, WITH_LIBRARY(map));
SPILLWAY_HOOK(cuMemUnmap, WITH_LIBRARY(unmap));
SPILLWAY_HOOK(cuMemSetAccess, WITH_LIBRARY(set_access));
SPILLWAY_HOOK(cuMemGetAllocationPropertiesFromHandle, WITH_LIBRARY(get_properties));
SPILLWAY_HOOK(cuMemExportToShareableHandle, WITH_LIBRARY(export_handle));
SPILLWAY_HOOK(cuMemImportFromShareableHandle, import_handle);
