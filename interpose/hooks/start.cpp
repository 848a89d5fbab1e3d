// The calls that a program starts with: looking up the driver's functions, and initialising it.
#include <string_view>

#include "interpose/hooks/hook.h"
#include "interpose/hooks/table.h"
#include "interpose/library.h"

using namespace spillway;

namespace {

/// The CUDA version from which `cuMemAlloc` means `cuMemAlloc_v2`.
constexpr int first_64_bit_version = 3020;

CUresult with_hook(CUresult result, const char* name, int version, void** function) {
  if (result != CUDA_SUCCESS || function == nullptr || *function == nullptr) return result;
  *function = hook_instead_of(*function);
  if (version >= first_64_bit_version && std::string_view(name) == "cuMemAlloc" &&
      *function != reinterpret_cast<void*>(&cuMemAlloc_v2) && Library::start() != nullptr) {
    log(LogLevel::warn,
        "this driver's cuMemAlloc for CUDA version %d isn't one that Spillway knows, so those "
        "allocations are not pooled, spilled or reported",
        version);
  }
  return result;
}

}  // namespace

SPILLWAY_EXPORT CUresult cuGetProcAddress(const char* symbol, void** pfn, int cudaVersion,
                                          cuuint64_t flags) {
  const CUresult result = driver().cuGetProcAddress(symbol, pfn, cudaVersion, flags);
  return guarded([&] { return with_hook(result, symbol, cudaVersion, pfn); });
}

SPILLWAY_EXPORT CUresult cuGetProcAddress_v2(const char* symbol, void** pfn, int cudaVersion,
                                             cuuint64_t flags,
                                             CUdriverProcAddressQueryResult* symbolStatus) {
  const CUresult result =
      driver().cuGetProcAddress_v2(symbol, pfn, cudaVersion, flags, symbolStatus);
  return guarded([&] { return with_hook(result, symbol, cudaVersion, pfn); });
}

SPILLWAY_EXPORT CUresult cuInit(unsigned int Flags) {
  return guarded([&] {
    Library* library = Library::start();
    const CUresult result = driver().cuInit(Flags);
    if (library != nullptr && result == CUDA_SUCCESS) library->begin_reporting();
    return result;
  });
}
