#include "tests/sim/migration.h"

#include <sys/mman.h>

#include <algorithm>
#include <fstream>

#include "tests/sim/memory.h"

namespace sim {
namespace {

struct Granule {
  CUdevice device = 0;
  bool migrated = false;
  bool preferred = true;
};

std::map<CUdeviceptr, Granule>& granules() {
  static auto* all = new std::map<CUdeviceptr, Granule>;
  return *all;
}

/// A real driver hears from the kernel when pageable memory is unmapped. Here advised ranges are
/// marked MADV_DONTDUMP, and one that has lost the mark is gone, even if its address is in use.
void forget_unmapped() {
  if (std::ranges::all_of(granules(), [](auto& each) { return allocation_around(each.first); })) {
    return;  // Managed memory is forgotten when it is freed.
  }
  std::map<CUdeviceptr, Granule> mapped;
  std::ifstream smaps("/proc/self/smaps");
  CUdeviceptr start = 0;
  CUdeviceptr end = 0;
  bool is_private = false;  // No other mapping migrates.
  for (std::string line; std::getline(smaps, line);) {
    if (line.find('-') < line.find(' ')) {
      start = std::stoull(line, nullptr, 16);
      end = std::stoull(line.substr(line.find('-') + 1), nullptr, 16);
      is_private = line[line.find(' ') + 4] == 'p';
    } else if (is_private && line.starts_with("VmFlags:") &&
               line.find(" dd") != std::string::npos) {
      mapped.insert(granules().lower_bound(start), granules().lower_bound(end));
    }
  }
  granules() = std::move(mapped);
}

}  // namespace

void prefer_device(CUdeviceptr base, size_t bytes, CUdevice device) {
  forget_unmapped();
  require(madvise(bytes_at(base), bytes, MADV_DONTDUMP) == 0);
  for (size_t offset = 0; offset < bytes; offset += granule) {
    Granule& state = granules()[base + offset];
    state = {device, state.migrated && state.device == device};
  }
}

void prefer_host(CUdeviceptr base, size_t bytes) {
  if (granules().lower_bound(base) == granules().lower_bound(base + bytes)) return;
  forget_unmapped();
  const auto end = granules().lower_bound(base + bytes);
  for (auto next = granules().lower_bound(base); next != end;) {
    next->second.preferred = false;
    next = next->second.migrated ? std::next(next) : granules().erase(next);
  }
}

void move_to_host(CUdeviceptr base, size_t bytes) {
  const auto end = granules().lower_bound(base + bytes);
  for (auto next = granules().lower_bound(base); next != end;) {
    next->second.migrated = false;
    next = next->second.preferred ? std::next(next) : granules().erase(next);
  }
}

void evict(CUdevice device, size_t bytes) {
  for (auto next = granules().begin(); bytes > 0 && next != granules().end();) {
    const auto [address, state] = *next++;
    if (!state.migrated || state.device != device) continue;
    move_to_host(address, granule);
    bytes -= std::min(bytes, granule);
  }
}

void forget_advice(CUdeviceptr base, size_t bytes) {
  granules().erase(granules().lower_bound(base), granules().lower_bound(base + bytes));
}

void touch(CUdeviceptr base, size_t bytes) {
  const auto first = [&] { return granules().upper_bound(base - granule); };
  const auto end = [&] { return granules().lower_bound(base + bytes); };
  const auto unmoved =
      std::find_if(first(), end(), [](auto& each) { return !each.second.migrated; });
  if (unmoved == end()) return;
  size_t room = free_bytes(unmoved->second.device);
  for (auto each = first(); each != end() && room >= granule; ++each) {
    if (!std::exchange(each->second.migrated, true)) room -= granule;
  }
}

bool prefers_a_device(CUdeviceptr address) {
  const auto found = granules().find(address / granule * granule);
  return found != granules().end() && found->second.preferred;
}

Advice advice_for(CUdevice device) {
  forget_unmapped();
  Advice advice;
  for (const auto& [address, state] : granules()) {
    if (state.device != device) continue;
    if (state.preferred) advice.preferring += granule;
    if (state.migrated) advice.migrated += granule;
  }
  return advice;
}

}  // namespace sim
