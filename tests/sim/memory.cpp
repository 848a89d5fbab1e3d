#include "tests/sim/memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "tests/sim/migration.h"
#include "tests/sim/pool.h"
#include "tests/sim/work.h"

namespace sim {
namespace {

constexpr size_t largest_packed = size_t{1} << 20;

bool is_packed(const Allocation& allocation) {
  return allocation.kind == Allocation::Kind::device && allocation.size <= largest_packed;
}

std::vector<std::pair<Context*, std::weak_ptr<Mapping>>>& packed_mappings() {
  static auto* all = new std::vector<std::pair<Context*, std::weak_ptr<Mapping>>>;
  return *all;
}

std::set<const Mapping*>& all_mappings() {
  static auto* all = new std::set<const Mapping*>;
  return *all;
}

bool take_gap(const std::shared_ptr<Mapping>& mapping, Allocation& allocation) {
  const size_t size = round_up(allocation.size, packing);
  auto& gaps = mapping->gaps;
  const auto gap =
      std::ranges::find_if(gaps, [&](const auto& each) { return each.second >= size; });
  if (gap == gaps.end()) return false;
  allocation.base = gap->first;
  allocation.mapping = mapping;
  cut_gap(gaps, allocation.base, size);
  return true;
}

void pack(Allocation& allocation) {
  std::erase_if(packed_mappings(), [](const auto& entry) { return entry.second.expired(); });
  for (const auto& [context, mapping] : packed_mappings()) {
    if (context == allocation.context && take_gap(mapping.lock(), allocation)) return;
  }
  const auto mapping = map_on_device(allocation.context->device, granule);
  mapping->gaps[mapping->base] = granule;
  packed_mappings().emplace_back(allocation.context, mapping);
  take_gap(mapping, allocation);
}

void unpack(const Allocation& allocation) {
  const size_t size = round_up(allocation.size, packing);
  std::fill_n(bytes_at(allocation.base), size, 0);  // The driver scrubs what is freed.
  add_gap(allocation.mapping->gaps, allocation.base, size);
}

}  // namespace

void cut_gap(Gaps& gaps, CUdeviceptr base, size_t size) {
  const size_t whole = gaps.extract(base).mapped();
  if (whole > size) gaps[base + size] = whole - size;
}

void add_gap(Gaps& gaps, CUdeviceptr base, size_t size) {
  auto gap = gaps.emplace(base, size).first;
  if (auto above = gaps.extract(base + size)) gap->second += above.mapped();
  if (gap != gaps.begin() && std::prev(gap)->first + std::prev(gap)->second == gap->first) {
    std::prev(gap)->second += gap->second;
    gaps.erase(gap);
  }
}

void set_access(std::set<CUdevice>& devices, std::span<const CUmemAccessDesc> changes) {
  for (const CUmemAccessDesc& change : changes) {
    require(change.location.type == CU_MEM_LOCATION_TYPE_DEVICE);
    machine().device(change.location.id);
    devices.erase(change.location.id);
    if (change.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE) devices.insert(change.location.id);
  }
}

CUdeviceptr map_granules(size_t size, CUdeviceptr wish) {
  const auto map = [](void* where, size_t bytes, int flags) {
    return mmap(where, bytes, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
  };
  if (wish != 0 && wish % granule == 0 &&
      map(bytes_at(wish), size, MAP_FIXED_NOREPLACE) == bytes_at(wish)) {
    return wish;
  }
  void* padded = map(nullptr, size + granule, 0);
  require(padded != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  const auto start = reinterpret_cast<CUdeviceptr>(padded);
  const CUdeviceptr base = round_up(start, granule);
  if (base > start) munmap(padded, base - start);
  munmap(bytes_at(base + size), granule - (base - start));
  forget_pages(base, size);
  return base;
}

std::shared_ptr<Mapping> map_on_device(CUdevice device, size_t size) {
  auto mapping = std::make_shared<Mapping>(size);
  charge(device, size);
  mapping->charged = &machine().device(device);
  return mapping;
}

Mapping::Mapping(size_t size) : base(map_granules(size)), size(size) {
  all_mappings().insert(this);
}

Mapping::~Mapping() {
  all_mappings().erase(this);
  forget_pages(base, size);
  munmap(bytes_at(base), size);
  if (offset_in_file) {
    fallocate(physical_file(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, *offset_in_file,
              static_cast<off_t>(size));
  }
  if (shared_file >= 0) close(shared_file);
  if (charged != nullptr) charged->refund(size);
}

size_t bytes_in_host_handles() {
  size_t bytes = 0;
  for (const Mapping* each : all_mappings()) {
    if (each->offset_in_file && each->charged == nullptr) bytes += each->size;
  }
  return bytes;
}

int physical_file() {
  static const int file = memfd_create("physical memory", MFD_CLOEXEC);
  return file;
}

void require_no_seam(const Allocation& lower, const Allocation& upper) {
  require(lower.is_mapped_from_host() == upper.is_mapped_from_host() || !machine().has("no-seams"));
}

std::map<CUdeviceptr, Allocation>& allocations() {
  static auto* all = new std::map<CUdeviceptr, Allocation>;
  return *all;
}

std::uint64_t new_allocation_id() {
  static std::uint64_t last = 0;
  return ++last;
}

Allocation& allocate(size_t size, Allocation::Kind kind, Context& context) {
  using enum Allocation::Kind;
  const bool outlives_context = kind == stream_ordered || kind == in_graph;
  Allocation allocation{.size = size,
                        .kind = kind,
                        .context = outlives_context ? nullptr : &context.owner(),
                        .id = new_allocation_id(),
                        .device = context.device};
  require(size > 0);
  require(size < size_t{1} << 47, CUDA_ERROR_OUT_OF_MEMORY);
  if (is_packed(allocation)) {
    pack(allocation);
  } else {
    const size_t granules = round_up(size, granule);
    allocation.mapping = kind == device || kind == stream_ordered
                             ? map_on_device(context.device, granules)
                             : std::make_shared<Mapping>(granules);
    allocation.base = allocation.mapping->base;
    if (kind == managed) add_managed_pages(allocation.base, granules);
  }
  return allocations()[allocation.base] = allocation;
}

Allocation& freeable(CUdeviceptr base, bool pinned) {
  Allocation* allocation = allocation_around(base);
  require(allocation != nullptr && allocation->base == base);
  require(allocation->kind != Allocation::Kind::imported &&
          allocation->kind != Allocation::Kind::mapped);
  require((allocation->kind == Allocation::Kind::pinned) == pinned);
  return *allocation;
}

CUdeviceptr allocate_now(const void* result, size_t size, Allocation::Kind kind) {
  require(result != nullptr);
  require_no_strict_capture();
  return allocate(size, kind, current_context()).base;
}

void free_now(CUdeviceptr base, bool pinned) {
  if (base == 0) return;
  require_no_strict_capture();
  const Allocation& allocation = freeable(base, pinned);
  const std::uint64_t id = allocation.id;
  if (allocation.context != nullptr) finish(work_that_reaches(*allocation.context));
  deallocate(base, id);
}

void deallocate(CUdeviceptr base, std::uint64_t id) {
  const auto found = allocations().find(base);
  if (found == allocations().end() || found->second.id != id) return;
  if (is_packed(found->second)) unpack(found->second);
  if (found->second.pool != nullptr) found->second.pool->free(base, found->second.size);
  allocations().erase(found);
}

Allocation* allocation_around(CUdeviceptr address) {
  const auto above = allocations().upper_bound(address);
  if (above == allocations().begin()) return nullptr;
  Allocation& allocation = std::prev(above)->second;
  return address - allocation.base < allocation.size ? &allocation : nullptr;
}

bool is_on_host(CUdeviceptr address) {
  const Allocation* memory = allocation_around(address);
  if (memory == nullptr || memory->kind == Allocation::Kind::managed) return lies_on_host(address);
  return memory->kind == Allocation::Kind::pinned || memory->is_mapped_from_host();
}

size_t free_bytes(CUdevice device) {
  return_chunks_of_unmapped_pages();
  return machine().device(device).card.free_bytes();
}

void charge(CUdevice device, size_t bytes) {
  Device& state = machine().device(device);
  return_chunks_of_unmapped_pages();
  require(state.card.allocate(bytes), CUDA_ERROR_OUT_OF_MEMORY);
  state.used += bytes;
  state.peak = std::max(state.peak, state.used);
}

bool can_reach(Context& context, const Allocation& memory) {
  if (memory.kind == Allocation::Kind::mapped) return memory.access.contains(context.device);
  if (memory.pool != nullptr) return memory.pool->access.contains(context.device);
  if (memory.kind == Allocation::Kind::managed || memory.kind == Allocation::Kind::pinned)
    return true;
  return memory.device == context.device || context.owner().reachable.contains(memory.context);
}

void require_addressable(CUdeviceptr address, size_t bytes, std::optional<CUdevice> device) {
  for (const Allocation* allocation = allocation_around(address); allocation != nullptr;) {
    const bool mapped = allocation->kind == Allocation::Kind::mapped;
    if (device && (mapped || allocation->pool != nullptr)) {
      require((mapped ? allocation->access : allocation->pool->access).contains(*device));
    }
    const CUdeviceptr end = allocation->base + allocation->size;
    if (bytes <= end - address) return;
    const Allocation* next = allocation_around(end);  // Only mappings run on into each other.
    require(mapped && next != nullptr && next->kind == Allocation::Kind::mapped);
    require_no_seam(*allocation, *next);
    allocation = next;
  }
  require(!Pool::any_has_reserved(address) && !is_reserved(address));
  const size_t into_page = address % static_cast<size_t>(sysconf(_SC_PAGESIZE));
  require(machine().has("sam") && !machine().has("sam-refuses-" + std::string(current_call())));
  // This asks whether it is mapped. `msync` itself would be a cancellation point.
  require(syscall(SYS_msync, address - into_page, bytes + into_page, MS_ASYNC) == 0);
}

}  // namespace sim
