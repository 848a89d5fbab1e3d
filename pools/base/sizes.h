// Units, and the arithmetic on byte counts that every layer shares.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

namespace spillway {

using std::size_t;
using Address = std::uint64_t;

inline constexpr size_t KiB = 1024;
inline constexpr size_t MiB = 1024 * KiB;
inline constexpr size_t GiB = 1024 * MiB;
inline constexpr size_t unlimited = std::numeric_limits<size_t>::max();

/// In both rounding functions, `unit` must be a power of two.
constexpr size_t round_down(size_t bytes, size_t unit) { return bytes & ~(unit - 1); }
constexpr size_t round_up(size_t bytes, size_t unit) { return round_down(bytes + unit - 1, unit); }

/// Returns `bytes - taken`, or 0 if that would be negative.
constexpr size_t saturating_sub(size_t bytes, size_t taken) {
  return bytes > taken ? bytes - taken : 0;
}

}  // namespace spillway
