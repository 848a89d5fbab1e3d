#include "interpose/spill/host_budget.h"

#include <bit>
#include <thread>
#include <utility>

#include "report/base/text.h"

namespace spillway {

bool HostBudget::reserve(size_t bytes, std::string& why_not) {
  if (bytes == 0) return true;
  const HostMemory host = read_host_();
  if (host.is_incomplete) {
    why_not =
        "the process has no free file descriptor with which to read the host's memory limits; "
        "raise the number of descriptors with `ulimit -n`";
    return false;
  }
  const size_t limit = limit_on(host);
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(1500))) {
    const LockGuard locked(mutex_);
    if (bytes > saturating_sub(limit, reserved_)) {
      why_not = "spills already hold " + readable_size(reserved_) +
                " of host memory, and this one would exceed SPILLWAY_SPILL_LIMIT, which is " +
                readable_size(limit);
      return false;
    }
    // Check that the host really has the memory, as a CUDA error is better than the kernel's OOM
    // killer. Reading the page tables is slow, so that is done only if the first check fails.
    size_t others = 0;
    if (claim(bytes, host, others) || (recount_untouched() && claim(bytes, host, others)))
      return true;

    // Pages that another process has just touched count twice, in the kernel's figures and in that
    // process's claim, until it refreshes the claim. So if only such claims are in the way, sleep
    // and try again, but at most once in ten seconds.
    if (others == 0 || Clock::now() < next_wait_for_others_) {
      why_not = "spilling it would leave less than 5% of the host's " + readable_size(host.total) +
                " available";
      if (others > 0)
        why_not += ", counting the " + readable_size(others) + " that other processes have spilled";
      return false;
    }
    next_wait_for_others_ = Clock::now() + std::chrono::seconds(10);
  }
}

bool HostBudget::claim(size_t bytes, const HostMemory& host, size_t& claimed_by_others) {
  // The lock on the first limit's file lets only one process at a time check and claim memory.
  std::unique_lock<HostClaims> deciding;
  std::map<std::string, size_t> others;
  for (const HostMemory::Limit& limit : host.limits) {
    HostClaims& claims = claims_.try_emplace(limit.file, limit.file).first->second;
    if (!deciding) deciding = std::unique_lock(claims);
    others[limit.file] = claims.of_others();
  }
  // Read the kernel's figures after the claims. In the other order, a page that another process
  // touches in between would be in neither figure.
  const HostMemory now = read_host_();
  const size_t wanted = now.total / 20 + bytes;
  claimed_by_others = 0;
  if (now.is_incomplete || wanted + untouched_ > now.available) return false;
  if (!now.limits.empty()) machine_limit_file_ = now.limits.front().file;
  for (const HostMemory::Limit& limit : now.limits) {
    const size_t needed = wanted + uncounted_by(limit.file);
    if (needed > limit.available) {
      claimed_by_others = 0;
      return false;
    }
    if (needed + others[limit.file] > limit.available) claimed_by_others = others[limit.file];
  }
  if (claimed_by_others > 0) return false;
  reserved_ += bytes;
  untouched_ += bytes;
  refreshes_without_change_ = 0;
  publish();
  return true;
}

bool HostBudget::can_spare(size_t bytes) {
  if (bytes == 0) return true;
  const HostMemory host = read_host_();
  const LockGuard locked(mutex_);
  return reserved_ + bytes <= limit_on(host) / 4 * 3 &&
         untouched_ + bytes + host.total / 10 <= host.available;
}

void HostBudget::cancel(size_t bytes) noexcept {
  const LockGuard locked(mutex_);
  reserved_ -= bytes;
  untouched_ -= bytes;
  publish();
}

void HostBudget::placed(const Extent& extent, Backing backing,
                        std::shared_ptr<const GranuleMap> granules) {
  const LockGuard locked(mutex_);
  const size_t bytes = granules != nullptr ? granules->host_bytes() : extent.size;
  const size_t untouched = backing == Backing::on_first_touch ? bytes : 0;
  extents_[extent.base] = {extent, backing, bytes, untouched, std::move(granules)};
  change_held(bytes, 0);
  untouched_ -= bytes - untouched;
  if (backing == Backing::outside_cgroup) outside_cgroup_ += bytes;
  publish();
}

void HostBudget::removed(const Extent& extent) noexcept {
  const LockGuard locked(mutex_);
  const auto entry = extents_.extract(extent.base);
  if (!entry) return;
  const Placed& placed = entry.mapped();
  change_held(0, placed.held);
  untouched_ -= placed.untouched;
  if (placed.backing == Backing::outside_cgroup) outside_cgroup_ -= placed.held;
  publish();
}

bool HostBudget::holds(const Extent& extent) noexcept {
  const LockGuard locked(mutex_);
  const auto found = extents_.find(extent.base);
  return found != extents_.end() && found->second.extent.serial == extent.serial;
}

void HostBudget::moved(const Extent& extent, size_t taken, size_t freed) noexcept {
  const LockGuard locked(mutex_);
  Placed& placed = extents_.find(extent.base)->second;
  placed.held += taken - freed;
  change_held(taken, freed);
  const size_t untouched = placed.backing == Backing::on_first_touch
                               ? std::min(placed.held, placed.untouched + taken)
                               : 0;
  untouched_ += untouched - std::exchange(placed.untouched, untouched) - taken;
  publish();
}

/// Reading the page tables is slow, so while nothing changes it is done ever less often, down to
/// every 32nd call.
void HostBudget::refresh() noexcept {
  const LockGuard locked(mutex_);
  const unsigned count = ++refreshes_without_change_;
  if (untouched_ > 0 && (std::has_single_bit(count) || count % 32 == 0) && recount_untouched()) {
    refreshes_without_change_ = 0;
  }
}

bool HostBudget::recount_untouched() noexcept {
  const size_t before = untouched_;
  const PageTables page_tables;
  for (auto& [base, placed] : extents_) {
    if (placed.untouched == 0) continue;
    const size_t untouched = untouched_in(placed, page_tables);
    untouched_ += untouched - std::exchange(placed.untouched, untouched);
  }
  publish();
  return untouched_ != before;
}

/// Returns how much of an extent's host memory has no physical page yet. Memory that is held for
/// granules which are still moving to the host counts as untouched.
size_t HostBudget::untouched_in(const Placed& placed, const PageTables& page_tables) noexcept {
  const Extent& extent = placed.extent;
  if (placed.granules == nullptr) return page_tables.untouched_bytes(extent.base, extent.size);
  const GranuleMap& map = *placed.granules;
  size_t touched = 0;
  for (size_t at = 0; at < map.count(); ++at) {
    const size_t first = at;
    while (at < map.count() && map.is_on_host(at)) ++at;
    const size_t bytes = (at - first) * GranuleMap::granule;
    if (bytes == 0) continue;
    touched +=
        bytes - page_tables.untouched_bytes(extent.base + first * GranuleMap::granule, bytes);
  }
  return saturating_sub(placed.held, touched);
}

void HostBudget::publish() noexcept {
  for (auto& [file, claims] : claims_) claims.publish(uncounted_by(file));
}

size_t HostBudget::uncounted_by(const std::string& file) const noexcept {
  return untouched_ + (file == machine_limit_file_ ? 0 : outside_cgroup_);
}

void HostBudget::change_held(size_t taken, size_t freed) noexcept {
  reserved_ -= freed;
  held_ += taken - freed;
  most_held_ = std::max<size_t>(most_held_, held_);
}

}  // namespace spillway
