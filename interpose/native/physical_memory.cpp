#include "interpose/native/physical_memory.h"

namespace spillway {

PhysicalAllocation::~PhysicalAllocation() {
  // The program has released the handle that it knows. Only Spillway knows the host part's handle.
  if (is_split()) retry_once(driver().cuMemRelease, host_part);
  if (host_budget != nullptr) host_budget->removed(on_host());
}

void PhysicalMemory::add_handle(const Memory& memory) {
  const LockGuard locked(lock_);
  handles_.emplace(memory->handle, Mapping{.memory = memory});
}

void PhysicalMemory::add_mapping(const Mapping& mapping) {
  const LockGuard locked(lock_);
  mappings_.emplace(mapping.base, mapping);
  if (mapping.memory != nullptr && mapping.memory->host_bytes > 0) has_spilled_ = true;
}

PhysicalMemory::Memory PhysicalMemory::behind(Handle handle) {
  const LockGuard locked(lock_);
  const auto found = handles_.find(handle);
  return found != handles_.end() ? found->second.memory : nullptr;
}

PhysicalMemory::Mapping PhysicalMemory::mapping_around(Address address) {
  const LockGuard locked(lock_);
  const auto above = mappings_.upper_bound(address);
  if (above == mappings_.begin()) return {};
  const Mapping& mapping = std::prev(above)->second;
  return address - mapping.base < mapping.size ? mapping : Mapping{};
}

PhysicalMemory::Mapping PhysicalMemory::any_on(CUdevice device) {
  const LockGuard locked(lock_);
  for (const Table* table : {&mappings_, &handles_}) {
    for (const auto& [key, each] : *table) {
      if (each.memory && each.memory->device() == device && each.memory->host_bytes == 0)
        return each;
    }
  }
  return {};
}

std::vector<Address> PhysicalMemory::bases_in(Address base, size_t size) {
  std::vector<Address> bases;
  const LockGuard locked(lock_);
  for (auto each = mappings_.lower_bound(base);
       each != mappings_.end() && each->first - base < size; ++each) {
    bases.push_back(each->first);
  }
  return bases;
}

std::vector<PhysicalMemory::Run> PhysicalMemory::runs_in(Address base, size_t size) {
  if (!has_spilled()) return {{base, size}};
  std::vector<Run> runs;
  const auto extend = [&](Address from, size_t bytes, bool on_host) {
    if (bytes == 0) return;
    if (runs.empty() || runs.back().is_on_host != on_host) runs.push_back({from, 0, on_host});
    runs.back().size += bytes;
  };
  // The end of the mappings that cover the range from `base` without a gap, or 0 after a gap.
  Address tiled_to = base;
  const LockGuard locked(lock_);
  auto each = mappings_.upper_bound(base);
  if (each != mappings_.begin()) --each;
  for (; each != mappings_.end() && each->first < base + size; ++each) {
    const auto& [start, length, memory] = each->second;
    if (start + length <= base) continue;
    const size_t on_host = memory != nullptr ? std::min(memory->host_bytes, length) : 0;
    extend(start, length - on_host, false);
    extend(start + length - on_host, on_host, true);
    tiled_to = start == tiled_to ? start + length : 0;
  }
  if (runs.size() <= 1) return {{base, size}};
  return tiled_to == base + size ? runs : std::vector<Run>();
}

PhysicalMemory::Table PhysicalMemory::take(Table& table, std::uint64_t key, size_t span) {
  Table taken;
  const LockGuard locked(lock_);
  if (span == 0 && &table == &handles_) taken.insert(table.extract(key));
  for (auto next = table.lower_bound(key); next != table.end() && next->first - key < span;) {
    taken.insert(table.extract(next++));
  }
  return taken;
}

}  // namespace spillway
