#include "interpose/spill/managed_segments.h"

#include "pools/core/sizing.h"

namespace spillway {
namespace {

using sizing::granule;

/// Returns the most device memory that the driver may hold in advance for managed pages. The driver
/// takes 64 granules at a time, and keeps those that it doesn't need yet. Where the GPU's memory is
/// a NUMA node it takes them singly. See `alloc_root_chunk` in NVIDIA's UVM kernel module.
size_t most_spare_bytes_on(CUdevice device) {
  const int numa = device_attribute(device, CU_DEVICE_ATTRIBUTE_NUMA_CONFIG);
  return numa == CU_DEVICE_NUMA_CONFIG_NUMA_NODE ? 0 : 63 * granule;
}

/// Lets `peer` access a range in place. A failure is ignored: the peer still reads the right bytes,
/// although its access moves them to the host.
void map_for_peer(Address base, size_t bytes, CUdevice peer) {
  retry_once(driver().cuMemAdvise, base, bytes, CU_MEM_ADVISE_SET_ACCESSED_BY, peer);
}

}  // namespace

ManagedSegments::ManagedSegments(CUdevice device)
    : most_spare_bytes_(most_spare_bytes_on(device)) {}

void ManagedSegments::add(const Extent& extent) {
  const LockGuard locked(mutex_);
  segments_[extent.base] = {extent.serial, extent.size};
  for (const CUdevice peer : peers_) map_for_peer(extent.base, extent.size, peer);
}

void ManagedSegments::remove(const Extent& extent) noexcept {
  const LockGuard locked(mutex_);
  const auto found = segments_.find(extent.base);
  if (found == segments_.end() || found->second.serial != extent.serial) return;
  vacated_bytes_ -= found->second.vacated_bytes;
  segments_.erase(found);
}

void ManagedSegments::moved(const Transfer& transfer) noexcept {
  const size_t returning = transfer.run.bytes - transfer.bytes_on_first_visit;
  // For a move to the device the change is negative, and relies on unsigned wrap-around.
  const size_t change = transfer.to_host ? transfer.run.bytes : -returning;
  const LockGuard locked(mutex_);
  segments_.find(transfer.segment.base)->second.vacated_bytes += change;
  vacated_bytes_ += change;
}

void ManagedSegments::add_peer(CUdevice peer) {
  const LockGuard locked(mutex_);
  if (!peers_.insert(peer).second) return;
  for (const auto& [base, segment] : segments_) {
    map_for_peer(base, segment.size, peer);
  }
}

}  // namespace spillway
