// The hash function for direct-mapped caches, in which each key can occupy only one slot.
#pragma once

#include <cstddef>
#include <cstdint>

namespace spillway {

/// Returns the slot of `key` in a cache of 2^`bits` slots. Fibonacci hashing takes the top bits of
/// a product, so keys whose low bits are all zero, such as aligned addresses, still spread evenly.
constexpr std::size_t cache_slot(std::uint64_t key, unsigned bits) noexcept {
  return key * 0x9E3779B97F4A7C15ULL >> (64 - bits);
}

}  // namespace spillway
