#include "tests/sim/migration.h"

#include "pools/base/no_cancellation.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <ranges>

#include "tests/sim/memory.h"
#include "tests/sim/timing.h"

namespace sim {
namespace {

using Content = Card::Content;
using timing::Transfer;

constexpr CUdevice host = CU_DEVICE_CPU;
constexpr CUdevice nowhere = CU_DEVICE_INVALID;

struct Page {
  bool is_managed = false;
  CUdevice place = nowhere;
  CUdevice preferred = nowhere;
  bool is_read_mostly = false;
  bool is_discarded = false;
  bool has_host_memory = false;
  bool is_mapped_by_cpu = false;
  double arrival = 0;  ///< When its last move ends, by the modelled clock.
  std::set<CUdevice> accessed_by;
  std::set<CUdevice> mapped_by;  ///< Devices that have faulted, and now read it where it lies.
  std::map<CUdevice, Card::Chunk> chunks;
};

using Pages = std::map<CUdeviceptr, Page>;

Pages& pages() {
  static auto* all = new Pages;
  return *all;
}

/// How many chunks pageable memory holds. While there are none, nothing has to read /proc.
size_t pageable_chunks = 0;

Card& card_of(CUdevice device) { return machine().device(device).card; }

auto pages_in(CUdeviceptr base, size_t bytes) {
  return std::ranges::subrange(pages().lower_bound(base / granule * granule),
                               pages().lower_bound(base + bytes));
}

void drop_chunk(Page& page, CUdevice device) {
  card_of(device).give_back(page.chunks.extract(device).mapped());
  if (!page.is_managed) --pageable_chunks;
}

void drop_chunks(Page& page) {
  while (!page.chunks.empty()) drop_chunk(page, page.chunks.begin()->first);
}

/// A managed page keeps its host memory until it is freed. Linux frees that of a pageable one.
void set_place(Page& page, CUdevice place) {
  page.place = place;
  page.has_host_memory = place == host || (page.is_managed && page.has_host_memory);
  page.is_mapped_by_cpu = place == host && !page.is_managed;
  page.is_discarded = false;
  page.mapped_by.clear();
}

/// Any process may have evicted the page's chunks since it was last looked at.
Page& up_to_date(Page& page) {
  for (auto next = page.chunks.begin(); next != page.chunks.end();) {
    const auto [device, chunk] = *next++;
    if (card_of(device).holds(chunk)) continue;
    drop_chunk(page, device);
    if (page.place == device) set_place(page, page.is_discarded ? nowhere : host);
  }
  return page;
}

bool find_room(Page& page, CUdevice device) {
  if (const auto kept = page.chunks.find(device); kept != page.chunks.end()) {
    if (page.is_managed) card_of(device).mark(kept->second, Content::resident);
    return true;
  }
  const bool is_under_ats = !page.is_managed && machine().has("coherent");
  const std::optional<Card::Chunk> chunk =
      card_of(device).take_chunk(is_under_ats ? Content::unevictable : Content::resident,
                                 !is_under_ats && !machine().has("numa"));
  if (!chunk) return false;
  page.chunks[device] = *chunk;
  if (!page.is_managed) ++pageable_chunks;
  return true;
}

/// A page for which the device has no room goes to the host instead.
void move(Page& page, CUdevice to, Transfer transfer) {
  if (to != host && !find_room(page, to)) to = host;
  const CUdevice from = page.place;
  const bool has_bytes = from != nowhere && !page.is_discarded;
  if (from != to) page.arrival = timing::queue_on_link(has_bytes ? transfer : Transfer::no_bytes);
  set_place(page, to);
  if (from == to || !page.chunks.contains(from)) return;
  // `block_clear_resident_processor` only marks the chunk that a managed page has left.
  page.is_managed ? card_of(from).mark(page.chunks[from], Content::unused) : drop_chunk(page, from);
}

/// `map_get_allowed_destinations`: a device maps no remote page that prefers it or is read-mostly.
bool is_read_in_place(const Page& page, CUdevice device) {
  return page.place != nowhere && page.preferred != device && !page.is_read_mostly &&
         (page.accessed_by.contains(device) || page.mapped_by.contains(device));
}

/// `block_select_processor_residency`.
CUdevice place_after_fault(const Page& page, CUdevice device) {
  return page.is_read_mostly || page.preferred == nowhere ? device : page.preferred;
}

void forget(Pages::iterator first, Pages::iterator end) {
  for (auto& [address, page] : std::ranges::subrange(first, end)) drop_chunks(page);
  pages().erase(first, end);
}

/// Advised ranges of pageable memory are marked MADV_DONTDUMP. One that has lost the mark is gone,
/// even if its address is in use again. Only private mappings migrate.
void forget_unmapped() {
  const spillway::NoCancellation no_cancellation;  // The real driver reads no file here.
  if (std::ranges::all_of(pages(), [](auto& each) { return each.second.is_managed; })) return;
  std::map<CUdeviceptr, CUdeviceptr> marked;  // From each range's end to its start.
  std::ifstream smaps("/proc/self/smaps");
  CUdeviceptr start = 0;
  CUdeviceptr end = 0;
  bool is_private = false;
  for (std::string line; std::getline(smaps, line);) {
    if (line.find('-') < line.find(' ')) {
      start = std::stoull(line, nullptr, 16);
      end = std::stoull(line.substr(line.find('-') + 1), nullptr, 16);
      is_private = line[line.find(' ') + 4] == 'p';
    } else if (is_private && line.starts_with("VmFlags:") &&
               line.find(" dd") != std::string::npos) {
      marked[end] = start;
    }
  }
  for (auto next = pages().begin(); next != pages().end();) {
    const auto page = next++;
    const auto range = marked.upper_bound(page->first);
    const bool is_mapped = range != marked.end() && range->second < page->first + granule;
    if (!page->second.is_managed && !is_mapped) forget(page, next);
  }
}

}  // namespace

void add_managed_pages(CUdeviceptr base, size_t bytes) {
  for (size_t offset = 0; offset < bytes; offset += granule)
    pages()[base + offset].is_managed = true;
}

void add_pageable_pages(CUdeviceptr base, size_t bytes) {
  return_chunks_of_unmapped_pages();
  const size_t into_page = base % static_cast<size_t>(sysconf(_SC_PAGESIZE));
  require(madvise(bytes_at(base - into_page), bytes + into_page, MADV_DONTDUMP) == 0);
  for (CUdeviceptr at = base / granule * granule; at < base + bytes; at += granule) pages()[at];
}

void forget_pages(CUdeviceptr base, size_t bytes) {
  const auto range = pages_in(base, bytes);
  forget(range.begin(), range.end());
}

void advise(CUdeviceptr base, size_t bytes, CUmem_advise advice, CUdevice where) {
  for (auto& [address, page] : pages_in(base, bytes)) {
    switch (advice) {
      case CU_MEM_ADVISE_SET_READ_MOSTLY:
      case CU_MEM_ADVISE_UNSET_READ_MOSTLY:
        page.is_read_mostly = advice == CU_MEM_ADVISE_SET_READ_MOSTLY;
        break;
      case CU_MEM_ADVISE_SET_PREFERRED_LOCATION:
      case CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION:
        page.preferred = advice == CU_MEM_ADVISE_SET_PREFERRED_LOCATION ? where : nowhere;
        break;
      case CU_MEM_ADVISE_SET_ACCESSED_BY:
        page.accessed_by.insert(where);
        break;
      default:
        page.accessed_by.erase(where);
    }
  }
}

void prefetch(CUdeviceptr base, size_t bytes, CUdevice where) {
  for (auto& [address, page] : pages_in(base, bytes)) {
    if (up_to_date(page).place != where || page.is_discarded) {
      move(page, where, Transfer::copy);
    } else if (page.is_managed && where != host) {
      // `uvm_va_block_make_resident_finish` counts the page as newly resident all the same.
      card_of(where).mark(page.chunks[where], Content::resident);
    }
    if (where == host) page.is_mapped_by_cpu = true;
  }
}

void discard(CUdeviceptr base, size_t bytes) {
  for (auto& [address, page] : pages_in(base, bytes)) {
    if (address < base || address + granule > base + bytes) continue;
    *bytes_at(address) ^= 0xFF;
    if (!up_to_date(page).chunks.contains(page.place)) continue;
    page.is_discarded = true;
    card_of(page.place).mark(page.chunks[page.place], Content::discarded);
  }
}

void touch(CUdeviceptr base, size_t bytes, CUdevice device) {
  Device& user = machine().device(device);
  for (auto& [address, page] : pages_in(base, bytes)) {
    if (up_to_date(page).is_discarded) move(page, page.place, Transfer::no_bytes);
    if (page.place != device && !is_read_in_place(page, device)) {
      ++user.faults;
      if (const CUdevice to = place_after_fault(page, device); to != page.place) {
        move(page, to, Transfer::fault);
      }
      page.mapped_by.insert(device);
    }
    // `gpu_should_cache_sysmem`: a discrete GPU doesn't cache these, so every access counts.
    if (page.place == host) {
      user.link_bytes += std::min(base + bytes, address + granule) - std::max(base, address);
    }
  }
}

bool lies_on_host(CUdeviceptr address) {
  const auto found = pages().find(address / granule * granule);
  if (found == pages().end()) return true;
  const Page& page = up_to_date(found->second);
  return (page.place != nowhere ? page.place : page.preferred) == host;
}

double arrival_of(CUdeviceptr address) {
  const auto found = pages().find(address / granule * granule);
  return found != pages().end() ? found->second.arrival : 0;
}

void return_chunks_of_unmapped_pages() {
  if (pageable_chunks > 0) forget_unmapped();
}

PageFigures page_figures(CUdevice device) {
  forget_unmapped();
  PageFigures figures;
  for (auto& [address, page] : pages()) {
    up_to_date(page);
    if (page.preferred == device) figures.preferring += granule;
    if (page.chunks.contains(device)) {
      (page.place == device ? figures.resident : figures.unused) += granule;
    }
    if (page.has_host_memory) figures.host += granule;
    if (page.is_mapped_by_cpu) figures.mapped += granule;
  }
  return figures;
}

}  // namespace sim
