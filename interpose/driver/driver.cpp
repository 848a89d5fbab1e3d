#include "interpose/driver/driver.h"

#include <dlfcn.h>

#include <memory>

#include "interpose/driver/next_dlsym.h"

namespace spillway {
namespace {

constexpr Driver no_driver;

/// Another interposer may look up a hooked name while it answers one of our look-ups.
thread_local bool finding = false;

/// The handle is never closed, so the driver stays loaded for as long as we may call it.
std::unique_ptr<Driver> resolve() noexcept {
  void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return nullptr;
  std::unique_ptr<Driver> table(new (std::nothrow) Driver);
  if (table == nullptr) return nullptr;
#define SPILLWAY_RESOLVE(name) table->name.address = next_dlsym(library)(library, #name);
  SPILLWAY_HOOKED_CALLS(SPILLWAY_RESOLVE)
  SPILLWAY_OTHER_CALLS(SPILLWAY_RESOLVE)
#undef SPILLWAY_RESOLVE
  return table;
}

}  // namespace

// Threads race rather than lock: one that is running a constructor holds the loader's lock, and
// would deadlock with another that held ours and waited for the loader.
const Driver& Driver::find() noexcept {
  if (finding) return no_driver;
  finding = true;
  std::unique_ptr<Driver> table = resolve();
  dlerror();  // What we missed is not the program's error.
  finding = false;
  if (table == nullptr) return no_driver;
  const Driver* winner = nullptr;
  return found.compare_exchange_strong(winner, table.get()) ? *table.release() : *winner;
}

std::string error_name(CUresult result) {
  const char* name = nullptr;
  if (driver().cuGetErrorName(result, &name) == CUDA_SUCCESS) return name;
  return "CUDA error " + std::to_string(result);
}

int device_attribute(CUdevice device, CUdevice_attribute attribute) noexcept {
  int value = 0;
  return insist(driver().cuDeviceGetAttribute, &value, attribute, device) == CUDA_SUCCESS ? value
                                                                                          : 0;
}

CUcontext current_context() noexcept {
  CUcontext context = nullptr;
  return insist(driver().cuCtxGetCurrent, &context) == CUDA_SUCCESS ? context : nullptr;
}

CUcontext context_of(CUstream stream) noexcept {
  CUcontext context = nullptr;
  const CUresult result = insist(driver().cuStreamGetCtx, stream, &context);
  return result == CUDA_SUCCESS ? context : current_context();
}

std::optional<CUdevice> device_of(CUcontext context) noexcept {
  CUdevice device = 0;
  const auto ask = [&] { return insist(driver().cuCtxGetDevice, &device); };
  if (context == nullptr || in_context(context, ask) != CUDA_SUCCESS) return std::nullopt;
  return device;
}

}  // namespace spillway
