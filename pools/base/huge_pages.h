// Allocates host memory in 2 MiB transparent huge pages. They avoid most TLB misses in a large
// table that is accessed at random.
#pragma once

#include <sys/mman.h>

#include <memory>
#include <new>
#include <vector>

#include "pools/base/sizes.h"

namespace spillway {

inline constexpr size_t huge_page = 2 * MiB;

/// Maps private anonymous memory that is aligned to a huge page. `bytes` must be a multiple of
/// `huge_page`. Returns null if `mmap` fails.
inline void* map_huge_pages(size_t bytes) noexcept {
  // `mmap` doesn't promise this alignment, so map one huge page too many and trim both ends.
  void* mapped =
      mmap(nullptr, bytes + huge_page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const size_t before = -reinterpret_cast<std::uintptr_t>(mapped) % huge_page;
  char* aligned = static_cast<char*>(mapped) + before;
  if (before > 0) munmap(mapped, before);
  munmap(aligned + bytes, huge_page - before);
  madvise(aligned, bytes, MADV_HUGEPAGE);
  return aligned;
}

/// A standard allocator that uses huge pages if the size is a whole number of them, and
/// `std::allocator` otherwise.
template <class T>
struct HugePageAllocator {
  using value_type = T;

  T* allocate(size_t count) {
    const size_t bytes = count * sizeof(T);
    if (bytes % huge_page != 0) return std::allocator<T>().allocate(count);
    void* mapped = map_huge_pages(bytes);
    if (mapped == nullptr) throw std::bad_alloc();
    return static_cast<T*>(mapped);
  }

  void deallocate(T* items, size_t count) noexcept {
    if (count * sizeof(T) % huge_page != 0) return std::allocator<T>().deallocate(items, count);
    munmap(items, count * sizeof(T));
  }

  bool operator==(const HugePageAllocator&) const = default;
};

template <class T>
using HugePageVector = std::vector<T, HugePageAllocator<T>>;

}  // namespace spillway
