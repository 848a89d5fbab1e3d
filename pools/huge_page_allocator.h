// Host memory for tables that are read at random. Once they are large, most such reads would also
// miss the processor's cache of page translations.
#pragma once

#include <sys/mman.h>

#include <memory>
#include <new>
#include <vector>

#include "pools/sizes.h"

namespace spillway {

inline constexpr size_t huge_page = 2 * MiB;

template <class T>
struct HugePageAllocator {
  using value_type = T;

  T* allocate(size_t count) {
    const size_t bytes = count * sizeof(T);
    if (bytes % huge_page != 0) return std::allocator<T>().allocate(count);
    void* mapped = mmap(nullptr, bytes + huge_page, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    const size_t before = -reinterpret_cast<std::uintptr_t>(mapped) % huge_page;
    char* aligned = static_cast<char*>(mapped) + before;
    if (before > 0) munmap(mapped, before);
    munmap(aligned + bytes, huge_page - before);
    madvise(aligned, bytes, MADV_HUGEPAGE);
    return reinterpret_cast<T*>(aligned);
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
