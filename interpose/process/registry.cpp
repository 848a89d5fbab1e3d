#include "interpose/process/registry.h"

#include "interpose/process/device_thread.h"

namespace spillway {

Registry::Registry(const Settings& settings, Reporter& reporter, Callers& callers)
    : settings_(settings),
      reporter_(reporter),
      callers_(callers),
      budget_(settings.spill_limit, ranks_on_this_host(), [] { return HostMemory::read(); }) {}

Context* Registry::context_for(CUcontext handle) {
  const std::optional<CUdevice> ordinal = device_of(handle);
  Device* device = ordinal ? device_for(*ordinal) : nullptr;
  if (device == nullptr) return nullptr;
  CUcontext owner = owner_of(handle);
  const LockGuard locked(mutex_);
  live_contexts_.insert(owner);
  Context& context = contexts_
                         .try_emplace({owner, *ordinal}, owner, *device, budget_, callers_,
                                      exporters_, events_, settings_)
                         .first->second;
  context.cuda().begin();
  return &context;
}

Device* Registry::device_for(CUdevice ordinal) {
  const auto is_wanted = [&](const Device& device) { return device.ordinal() == ordinal; };
  if (Device* known = find_device(is_wanted)) return known;
  const LockGuard locked(mutex_);
  if (Device* added_meanwhile = find_device(is_wanted)) return added_meanwhile;
  size_t total_bytes = 0;
  const auto ask = [&] {
    return ask_true_size(driver().cuDeviceTotalMem_v2, &total_bytes, ordinal);
  };
  if (retry_once(ask) != CUDA_SUCCESS) return nullptr;
  auto* device = new Device(ordinal, total_bytes, settings_, reporter_, first_device_);
  {
    const LockGuard limit_locked(limit_mutex_);
    first_device_ = device;
    if (has_limit_changed_) device->set_limit(limit_);
  }
  if (device->shares()) device->start_sharing();
  // The host's budget is the whole process's, so only the first device's thread refreshes it.
  start_device_thread(*device, device->next() == nullptr ? &budget_ : nullptr);
  return device;
}

CUcontext Registry::any_context_on(CUdevice ordinal) {
  const LockGuard locked(mutex_);
  for (auto& [key, context] : contexts_) {
    if (key.second == ordinal && context.cuda().is_live()) return key.first;
  }
  return nullptr;
}

std::optional<Size> Registry::device_limit() {
  const LockGuard locked(limit_mutex_);
  return limit_;
}

void Registry::set_device_limit(const std::optional<Size>& limit) {
  const LockGuard locked(limit_mutex_);
  limit_ = limit;
  has_limit_changed_ = true;
  for (Device* device = first_device_; device != nullptr; device = device->next()) {
    device->set_limit(limit);
  }
}

void Registry::add_green(CUgreenCtx context, const Green& green) {
  const LockGuard locked(mutex_);
  greens_[context] = green;
}

std::optional<Registry::Green> Registry::find_green(CUgreenCtx context) {
  const LockGuard locked(mutex_);
  const auto found = greens_.find(context);
  return found != greens_.end() ? std::optional(found->second) : std::nullopt;
}

void Registry::remove_green(CUgreenCtx context) {
  const LockGuard locked(mutex_);
  greens_.erase(context);
}

std::vector<CUcontext> Registry::greens_of(CUcontext primary) {
  const LockGuard locked(mutex_);
  std::vector<CUcontext> handles;
  for (const auto& [context, green] : greens_) {
    if (green.primary == primary) handles.push_back(green.handle);
  }
  return handles;
}

CUcontext Registry::owner_of(CUcontext handle) {
  const LockGuard locked(mutex_);
  for (const auto& [context, green] : greens_) {
    if (green.handle == handle) return green.primary;
  }
  return handle;
}

void Registry::finish_deferred_frees(CUcontext handle) {
  if (settings_.free != Freeing::deferred || ContextLifetimes::is_this_thread_destroying()) return;
  CUcontext owner = owner_of(handle);
  find_device([&](const Device& device) {
    Context* context = nullptr;
    {
      const LockGuard locked(mutex_);
      const auto found = contexts_.find({owner, device.ordinal()});
      if (found != contexts_.end()) context = &found->second;
    }
    if (context != nullptr) context->finish_deferred_frees();
    return false;
  });
}

bool Registry::needs_the_driver() {
  const LockGuard locked(mutex_);
  return !live_contexts_.empty() ||
         find_device([](Device& device) { return device.needs_the_driver(); }) != nullptr;
}

void Registry::forget(CUcontext handle) {
  events_.forget(handle);
  const LockGuard locked(mutex_);
  live_contexts_.erase(handle);
  for (auto& [key, context] : contexts_) {
    if (key.first == handle) context.end();
    context.cuda().remove_peer(handle);
  }
}

}  // namespace spillway
