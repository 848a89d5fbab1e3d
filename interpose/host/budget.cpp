#include "interpose/host/budget.h"

#include <utility>

#include "report/text.h"

namespace spillway {

bool HostBudget::reserve(size_t bytes, std::string& why_not) {
  const HostMemory host = read_host_();
  const std::lock_guard locked(mutex_);
  const size_t limit = limit_on(host);
  if (bytes > left_after(limit, reserved_)) {
    why_not = "it would take the spilled bytes from " + readable_size(reserved_) +
              " past SPILLWAY_SPILL_LIMIT, which is " + readable_size(limit);
    return false;
  }
  // A CUDA error beats the kernel's OOM killer. Looking at the pages is slow, so it comes last.
  const size_t spare = left_after(host.available, host.total / 20);
  if (bytes + reserved_ > spare && bytes + promised_but_untouched() > spare) {
    why_not = "it would leave under 5% of the host's " + readable_size(host.total) + " available";
    return false;
  }
  reserved_ += bytes;
  return true;
}

void HostBudget::cancel(size_t bytes) noexcept {
  const std::lock_guard locked(mutex_);
  reserved_ -= bytes;
}

void HostBudget::placed(const Extent& extent) {
  const std::lock_guard locked(mutex_);
  extents_[extent.base] = extent;
}

void HostBudget::removed(const Extent& extent) noexcept {
  const std::lock_guard locked(mutex_);
  if (const auto entry = extents_.extract(extent.base)) reserved_ -= entry.mapped().host_bytes;
}

bool HostBudget::holds(const Extent& extent) noexcept {
  const std::lock_guard locked(mutex_);
  return extents_.contains(extent.base);
}

void HostBudget::moved(const Extent& extent, size_t host_bytes) noexcept {
  const std::lock_guard locked(mutex_);
  reserved_ +=
      host_bytes - std::exchange(extents_.find(extent.base)->second.host_bytes, host_bytes);
}

size_t HostBudget::promised_but_untouched() const {
  size_t bytes = reserved_;
  for (const auto& [base, extent] : extents_) {
    bytes -= extent.host_bytes - untouched_bytes(base + extent.device_bytes(), extent.host_bytes);
  }
  return bytes;
}

}  // namespace spillway
