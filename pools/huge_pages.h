// Private anonymous memory in the host's 2 MiB pages.
#pragma once

#include <sys/mman.h>

#include <cstdint>

#include "pools/sizes.h"

namespace spillway {

inline constexpr size_t huge_page = 2 * MiB;

/// Aligned to a huge page, of which `bytes` is a multiple. Null if the host refuses.
inline void* map_huge_pages(size_t bytes) noexcept {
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

}  // namespace spillway
