#include "interpose/driver/next_dlsym.h"

#include <dlfcn.h>

#include <atomic>

namespace spillway {
namespace {

// glibc keeps a symbol's first version for good.
constexpr const char* first_version = "GLIBC_2.2.5";

std::atomic<DlsymFunction> next{nullptr};

}  // namespace

DlsymFunction next_dlsym() noexcept {
  DlsymFunction found = next.load(std::memory_order_relaxed);
  if (found == nullptr) {
    const auto glibc = reinterpret_cast<DlsymFunction>(dlvsym(RTLD_NEXT, "dlsym", first_version));
    found = reinterpret_cast<DlsymFunction>(glibc(RTLD_NEXT, "dlsym"));
    next.store(found, std::memory_order_relaxed);
  }
  return found;
}

}  // namespace spillway
