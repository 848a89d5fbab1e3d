// Hooks for pinned host memory. The driver serves every call, and Spillway only counts the memory
// for reports.
#include "interpose/hooks/cuda/budgeted_call.h"

using namespace spillway;

namespace {

void count(Library& library, void* pointer, size_t bytes) {
  if (pointer == nullptr || bytes == 0) return;
  library.pinned().add(reinterpret_cast<Address>(pointer), bytes, library.call_sites().here(),
                       library.registry().owner_of(current_context()));
}

CUresult allocate(const auto& real, void** pointer, size_t bytes, auto... flags) {
  return on_success(real(pointer, bytes, flags...),
                    [&](Library& library) { count(library, *pointer, bytes); });
}

CUresult pin(const auto& real, void* pointer, size_t bytes, unsigned flags) {
  return on_success(real(pointer, bytes, flags),
                    [&](Library& library) { count(library, pointer, bytes); });
}

CUresult release(Library& library, const auto& real, void* pointer) {
  return library.pinned().release(reinterpret_cast<Address>(pointer),
                                  [&] { return real(pointer); });
}

}  // namespace

SPILLWAY_HOOK(cuMemAllocHost_v2, allocate);
SPILLWAY_HOOK(cuMemHostAlloc, allocate);
SPILLWAY_HOOK(cuMemHostRegister, pin);
SPILLWAY_HOOK(cuMemHostRegister_v2, pin);
SPILLWAY_HOOK(cuMemFreeHost, WITH_LIBRARY(release));
SPILLWAY_HOOK(cuMemHostUnregister, WITH_LIBRARY(release));
