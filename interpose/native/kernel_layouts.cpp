#include "interpose/native/kernel_layouts.h"

#include <optional>

namespace spillway {

/// Queries the parameters one by one, until the driver returns CUDA_ERROR_INVALID_VALUE for the
/// index past the last. Returns nothing after any other error.
static std::optional<KernelLayouts::Layout> ask_driver(CUfunction function) {
  KernelLayouts::Layout layout;
  const auto ask = [&](const auto& call, auto handle) {
    for (KernelLayouts::Parameter each;; layout.push_back(each)) {
      if (const CUresult result = call(handle, layout.size(), &each.offset, &each.size))
        return result;
    }
  };
  CUresult end = ask(driver().cuFuncGetParamInfo, function);
  if (end == CUDA_ERROR_INVALID_HANDLE) {
    end = ask(driver().cuKernelGetParamInfo, reinterpret_cast<CUkernel>(function));
  }
  if (end != CUDA_ERROR_INVALID_VALUE) return std::nullopt;
  return layout;
}

const KernelLayouts::Layout* KernelLayouts::look_up(CUfunction function) {
  const std::uint64_t epoch = epoch_;
  Kernel* kernel = nullptr;
  {
    const LockGuard locked(lock_);
    kernel = &kernels_.try_emplace(function, function).first->second;
  }
  if (kernel->epoch < epoch) {
    std::optional<Layout> layout = ask_driver(function);
    const LockGuard locked(lock_);
    if (kernel->epoch < epoch) {  // Another thread's answer may be the newer.
      kernel->layout = layout ? &*distinct_.insert(*std::move(layout)).first : nullptr;
      kernel->epoch = epoch;
    }
  }
  recent(function).store(kernel, std::memory_order_release);
  return kernel->layout;
}

}  // namespace spillway
