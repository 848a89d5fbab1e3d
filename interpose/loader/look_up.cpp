// `cuGetProcAddress`, by which every CUDA runtime finds the driver's calls. The driver answers from
// a table of its own, so redirecting its symbols doesn't reach these answers.
#include <algorithm>

#include "interpose/hooks/hook.h"
#include "interpose/loader/redirect.h"
#include "interpose/loader/table.h"

using namespace spillway;

namespace {

/// The newest CUDA whose calls calls.h has been compared with.
constexpr int newest_known_version = 13020;

/// The CUDA version from which a call's plain name means this symbol, as in cudaTypedefs.h.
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

/// The hooked call that a look-up means, or null. `version` must be a known one.
const CallRow* call_meant_by(std::string_view name, int version, cuuint64_t flags) {
  const bool per_thread = (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0;
  const CallRow* meant = nullptr;
  for (const CallRow& call : hooked_calls()) {  // Later versions and `_ptsz` forms come later.
    if (call.name.substr(0, call.name.find('_')) == name &&
        first_version_of(call.name) <= version &&
        (per_thread || call.name.find("_pt") == std::string_view::npos)) {
      meant = &call;
    }
  }
  return meant;
}

/// A real driver answers with the address of an exported symbol, which settles the version. A
/// forwarder answers with another library's, so there the name and the version have to.
const CallRow* call_behind(void* answer, DriverLibrary& library, const char* name, int version,
                           cuuint64_t flags) {
  for (const CallRow& call : hooked_calls()) {
    if (call.address_in(library.calls) == answer) return &call;
  }
  const CallRow* meant = call_meant_by(name, std::min(version, newest_known_version), flags);
  if (meant == nullptr || version <= newest_known_version) return meant;

  // A newer version of CUDA may have changed the call's parameters.
  void* known = nullptr;
  if (library.calls.cuGetProcAddress(name, &known, newest_known_version, flags) == missing_call) {
    library.calls.cuGetProcAddress_v2(name, &known, newest_known_version, flags, nullptr);
  }
  if (known == answer) return meant;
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
  DriverLibrary& library = *std::ranges::find_if(driver_libraries, [&](DriverLibrary& each) {
    return call_named(real.name)->address_in(each.calls) == real.address;
  });
  const CallRow* call = call_behind(*function, library, name, version, flags);
  if (call == nullptr) return result;
  if (void*& own = call->address_in(library.calls); own == nullptr) {
    // A forwarder needn't export every call. The library behind it may be hooked itself.
    if (library_of_entry_point(reinterpret_cast<Address>(*function)) != nullptr) return result;
    own = *function;
  }
  *function = reinterpret_cast<void*>(call->entry_point(library));
  return result;
}

}  // namespace

SPILLWAY_HOOK_IN_EVERY_DRIVER(cuGetProcAddress, look_up);
SPILLWAY_HOOK_IN_EVERY_DRIVER(cuGetProcAddress_v2, look_up);
