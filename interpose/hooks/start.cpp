// The calls that a program starts with: looking up the driver's functions, and initialising it.
#include <string_view>

#include "interpose/hooks/hook.h"
#include "interpose/hooks/table.h"
#include "interpose/library.h"

using namespace spillway;

namespace {

/// The CUDA version from which `cuMemAlloc` means `cuMemAlloc_v2`.
constexpr int first_64_bit_version = 3020;

CUresult look_up(const auto& real, const char* name, void** function, int version, auto... rest) {
  const CUresult result = real(name, function, version, rest...);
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

CUresult initialise(const auto& real, unsigned flags) {
  Library* library = Library::start();
  const CUresult result = real(flags);
  if (library != nullptr && result == CUDA_SUCCESS) library->begin_reporting();
  return result;
}

}  // namespace

SPILLWAY_HOOK(cuGetProcAddress, look_up);
SPILLWAY_HOOK(cuGetProcAddress_v2, look_up);
SPILLWAY_HOOK(cuInit, initialise);
