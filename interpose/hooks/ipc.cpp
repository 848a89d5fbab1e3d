// Exporting memory to another process. The driver exports whole pages, so the importer of a slice
// would read the wrong bytes. Such an export fails instead.
#include <atomic>

#include "interpose/hooks/hook.h"
#include "interpose/library.h"

using namespace spillway;

namespace {

CUresult refuse_export(std::atomic<bool>& explained, const char* why) {
  if (!explained.exchange(true)) log(LogLevel::warn, "cuIpcGetMemHandle can't export %s", why);
  return CUDA_ERROR_NOT_SUPPORTED;
}

}  // namespace

SPILLWAY_EXPORT CUresult cuIpcGetMemHandle(CUipcMemHandle* pHandle, CUdeviceptr dptr) {
  static std::atomic<bool> explained_slice;
  static std::atomic<bool> explained_spill;
  Placement placement = Placement::elsewhere;
  any_device([&](Device& device) {
    placement = device.allocator().prepare_export(dptr);
    return placement != Placement::elsewhere;
  });
  switch (placement) {
    case Placement::shared_page:
      return refuse_export(explained_slice,
                           "a slice of a pooled page; SPILLWAY_POOL=exclusive avoids slices");
    case Placement::spilled:
      return refuse_export(explained_spill, "spilled memory; SPILLWAY_SPILL=off never spills");
    default:
      return driver().cuIpcGetMemHandle(pHandle, dptr);
  }
}
