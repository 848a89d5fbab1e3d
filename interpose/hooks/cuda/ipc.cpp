// Hooks for legacy CUDA IPC (`cuIpcGetMemHandle` and its relatives). The driver exports only whole
// segments. So a slice, which is a block that shares its segment with others, gets a token in place
// of a driver handle. The token names a record of the segment's handle and the slice's offset, and
// only a process that runs Spillway can open it.
#include "interpose/hooks/cuda/out_of_memory.h"
#include "interpose/hooks/hook.h"
#include "interpose/process/locate.h"

using namespace spillway;

namespace {

CUresult get_handle(Library& library, const auto& real, CUipcMemHandle* handle,
                    CUdeviceptr address) {
  Exporters::note_export();
  const std::optional<FoundBlock> block = locate(address);
  if (!block || handle == nullptr) return real(handle, address);
  // Let the driver give its own error for an address in no live block, and for a stream-ordered
  // block, which it wouldn't export through this call either.
  if (block->size == 0 || block->stream_ordered) return real(handle, invalid_address);
  if (block->traits.movable && block->device->placement() == Placement::use) {
    WARN_ONCE(
        "cuIpcGetMemHandle can't export this block, because SPILLWAY_PLACEMENT=use allocates "
        "movable memory, which CUDA IPC doesn't support; set SPILLWAY_PLACEMENT=order, or allocate "
        "the block in persistent or dedicated mode");
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  if (block->evictable) {
    WARN_ONCE(
        "cuIpcGetMemHandle can't export a block that was placed in the device's headroom (the "
        "memory that Spillway leaves for the driver), because such a block is movable memory, "
        "which CUDA IPC doesn't support; set SPILLWAY_HEADROOM=0 to get ordinary device memory "
        "there too");
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  if (block->traits.movable && block->listed_as != PoolKind::spill) {
    WARN_ONCE(
        "cuIpcGetMemHandle can't export a block that was allocated after the first spill, because "
        "such a block is movable memory, which CUDA IPC doesn't support; set "
        "SPILLWAY_PLACEMENT=order to get ordinary device memory for every block that fits on the "
        "device");
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  if (block->traits.movable) {
    WARN_ONCE(
        "cuIpcGetMemHandle can't export spilled memory; set SPILLWAY_SPILL=off to make an "
        "allocation fail instead of spilling");
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  if (block->is_async_or_mapped()) {
    WARN_ONCE(
        "cuIpcGetMemHandle can't export memory that comes from SPILLWAY_POOL=%s; set "
        "SPILLWAY_POOL=adaptive, or allocate the block in dedicated mode",
        pool_names.at(static_cast<size_t>(block->listed_as)));
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  return library.exports().handle_for(block->device->allocator().arena(), *block, *handle);
}

CUresult open_handle(Library& library, const auto& real, CUdeviceptr* pointer,
                     CUipcMemHandle handle, unsigned flags) {
  if (pointer == nullptr) return real(pointer, handle, flags);
  const std::optional<SliceRecord> record =
      is_token(handle) ? read_record(handle) : SliceRecord{handle, 0, 0};
  if (!record) {
    WARN_ONCE(
        "cuIpcOpenMemHandle can't find the shared-memory record that describes this pooled block: "
        "either the block has been freed, or the exporting process has ended, belongs to another "
        "user or is in another IPC namespace; set SPILLWAY_POOL=exclusive in the exporting process "
        "to export blocks without such records");
    return CUDA_ERROR_INVALID_VALUE;
  }
  CUdeviceptr segment = 0;
  if (const CUresult result = call_with_oom_retry_here(real, &segment, record->segment, flags))
    return result;
  library.imports().add({.base = segment + record->offset,
                         .segment = segment,
                         .size = record->size,
                         .handle = handle,
                         .context = library.registry().owner_of(current_context())});
  *pointer = segment + record->offset;
  return CUDA_SUCCESS;
}

CUresult close_handle(Library& library, const auto& real, CUdeviceptr pointer) {
  const std::optional<Import> import =
      library.imports().take(pointer, library.registry().owner_of(current_context()));
  // The program hasn't opened this pointer through Spillway. If it is the base of a segment that is
  // open for other slices, the driver must not close that segment, so pass an invalid address.
  if (!import) return real(library.imports().has_segment(pointer) ? invalid_address : pointer);
  const CUresult result = real(import->segment);
  if (result != CUDA_SUCCESS) library.imports().put_back(*import);
  return result;
}

}  // namespace

SPILLWAY_HOOK(cuIpcGetMemHandle, WITH_LIBRARY(get_handle));
SPILLWAY_HOOK(cuIpcOpenMemHandle, WITH_LIBRARY(open_handle));
SPILLWAY_HOOK(cuIpcOpenMemHandle_v2, WITH_LIBRARY(open_handle));
SPILLWAY_HOOK(cuIpcCloseMemHandle, WITH_LIBRARY(close_handle));
