// The hook of `cuGetProcAddress`, which the CUDA runtime uses to find the driver's functions. The
// driver answers from an internal table, which redirecting its ELF symbols doesn't affect. So this
// hook replaces the address of each hooked function with Spillway's entry point.
#include <algorithm>

#include "interpose/hooks/hook.h"
#include "interpose/loader/real_driver.h"
#include "interpose/loader/redirect.h"
#include "interpose/loader/table.h"

using namespace spillway;

namespace {

/// The newest CUDA version whose API has been checked against the list in driver/calls.h.
constexpr int newest_known_version = 13020;

/// Returns the first CUDA version for which `cuGetProcAddress` resolves a base name, such as
/// "cuCtxCreate", to `symbol`, such as "cuCtxCreate_v3". The numbers come from cudaTypedefs.h.
int first_version_of(std::string_view symbol) {
  constexpr std::pair<std::string_view, int> later[] = {{"cuCtxDestroy_v2", 4000},
                                                        {"cuStreamDestroy_v2", 4000},
                                                        {"cuMemHostRegister_v2", 6050},
                                                        {"cuStreamBeginCapture_v2", 10010},
                                                        {"cuDevicePrimaryCtxRelease_v2", 11000},
                                                        {"cuDevicePrimaryCtxReset_v2", 11000},
                                                        {"cuIpcOpenMemHandle_v2", 11000},
                                                        {"cuGraphInstantiate_v2", 11000},
                                                        {"cuCtxCreate_v3", 11040},
                                                        {"cuGetProcAddress_v2", 12000},
                                                        {"cuGraphExecUpdate_v2", 12000},
                                                        {"cuGraphAddNode_v2", 12030},
                                                        {"cuCtxCreate_v4", 12050},
                                                        {"cuMemcpyBatchAsync_v2", 13000},
                                                        {"cuMemcpy3DBatchAsync_v2", 13000}};
  for (const auto& [name, version] : later) {
    if (symbol.starts_with(name)) return version;
  }
  constexpr int first_64_bit_version = 3020;
  return symbol.find("_v2") != std::string_view::npos ? first_64_bit_version : 0;
}

/// Returns the hooked call that `cuGetProcAddress(name, ..., version, flags)` asks for, or null if
/// it isn't hooked. `version` must not exceed `newest_known_version`.
const CallRow* call_meant_by(std::string_view name, int version, cuuint64_t flags) {
  const bool per_thread = (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0;
  const CallRow* meant = nullptr;
  // The last match wins, because calls.h lists newer versions and `_ptsz` forms after the others.
  for (const CallRow& call : hooked_calls()) {
    if (call.name.substr(0, call.name.find('_')) == name &&
        first_version_of(call.name) <= version &&
        (per_thread || call.name.find("_pt") == std::string_view::npos)) {
      meant = &call;
    }
  }
  return meant;
}

/// Returns the hooked call whose address the driver gave as `answer`, or null if it isn't hooked.
///
/// A real driver returns the address of one of its exported symbols, which identifies the version
/// of the call exactly. A forwarding driver (see driver_libraries.h) returns an address in another
/// library, so the call has to be deduced from `name`, `version` and `flags`.
const CallRow* call_behind(void* answer, DriverLibrary& library, const char* name, int version,
                           cuuint64_t flags) {
  for (const CallRow& call : hooked_calls()) {
    if (call.address_in(library.calls) == answer) return &call;
  }
  const CallRow* meant = call_meant_by(name, std::min(version, newest_known_version), flags);
  if (meant == nullptr || version <= newest_known_version) return meant;

  // A newer CUDA version may have changed the call's parameters. Hook the call only if the driver
  // returns the same function for the newest version that Spillway knows.
  if (real_address_of(library, name, newest_known_version, flags) == answer) return meant;
  if (meant->name.starts_with("cuMemFree") || meant->name.starts_with("cuMemAlloc_")) {
    disable_hooks("the program has asked for a newer cuMemAlloc or cuMemFree than Spillway knows");
  }
  return nullptr;
}

CUresult look_up(const auto& real, const char* name, void** function, int version, cuuint64_t flags,
                 auto... status) {
  if (name != nullptr) Exporters::note_look_up(name, hook_caller);
  const CUresult result = real(name, function, version, flags, status...);
  if (result != CUDA_SUCCESS || function == nullptr || *function == nullptr) return result;
  // Find the driver library that `real` belongs to.
  DriverLibrary& library = *std::ranges::find_if(driver_libraries, [&](DriverLibrary& each) {
    return call_named(real.name)->address_in(each.calls) == real.address;
  });
  const CallRow* call = call_behind(*function, library, name, version, flags);
  if (call == nullptr) return result;
  if (void*& own = call->address_in(library.calls); own == nullptr) {
    // A forwarding driver needn't export every call, so this may be the first time that the real
    // address is seen. If the address is already one of Spillway's entry points, the library behind
    // the forwarder is hooked, and the call must not be hooked twice.
    if (library_of_entry_point(reinterpret_cast<Address>(*function)) != nullptr) return result;
    own = *function;
  }
  *function = reinterpret_cast<void*>(call->entry_point(library));
  return result;
}

}  // namespace

SPILLWAY_HOOK_IN_EVERY_DRIVER(cuGetProcAddress, look_up);
SPILLWAY_HOOK_IN_EVERY_DRIVER(cuGetProcAddress_v2, look_up);
