// Which slot a key has in a cache that keeps one entry for each.
#pragma once

#include <cstddef>
#include <cstdint>

namespace spillway {

/// One of 2 to the power `bits`, by Fibonacci hashing, which spreads aligned addresses too.
constexpr std::size_t cache_slot(std::uint64_t key, unsigned bits) noexcept {
  return key * 0x9E3779B97F4A7C15ULL >> (64 - bits);
}

}  // namespace spillway
