// Host memory for tables that are read at random. Once they are large, most such reads would also
// miss the processor's cache of page translations.
#pragma once

#include <sys/mman.h>

#include <memory>
#include <new>
#include <vector>

#include "pools/huge_pages.h"

namespace spillway {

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
