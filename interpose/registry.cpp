#include "interpose/registry.h"

namespace spillway {

Registry::Registry(const Settings& settings, Reporter& reporter)
    : settings_(settings),
      reporter_(reporter),
      budget_(settings.spill_limit, ranks_on_this_host(), [] { return HostMemory::read(); }) {}

Context* Registry::context_for(CUcontext handle) {
  CUdevice ordinal = 0;
  if (in_context(handle, [&] { return driver().cuCtxGetDevice(&ordinal); }) != CUDA_SUCCESS) {
    return nullptr;
  }
  const std::lock_guard locked(mutex_);
  Device* device = device_for(ordinal);
  if (device == nullptr) return nullptr;
  return &contexts_.try_emplace({handle, ordinal}, handle, *device, budget_).first->second;
}

Device* Registry::device_for(CUdevice ordinal) {
  Device* known = find_device([&](const Device& device) { return device.ordinal() == ordinal; });
  if (known != nullptr) return known;
  size_t total_bytes = 0;
  if (driver().cuDeviceTotalMem_v2(&total_bytes, ordinal) != CUDA_SUCCESS) return nullptr;
  first_device_ = new Device(ordinal, total_bytes, settings_, reporter_, first_device_);
  return first_device_;
}

void Registry::forget(CUcontext handle) {
  const std::lock_guard locked(mutex_);
  for (auto& [key, context] : contexts_) {
    if (key.first == handle) context.end();
    context.pages().remove_peer(handle);
  }
}

}  // namespace spillway
