// The options of an allocator and of one request, and how a request ends.
#pragma once

#include <optional>
#include <string>

#include "pools/core/block.h"

namespace spillway {

enum class Pooling : std::uint8_t { adaptive, exclusive, off, async, mapped };  ///< SPILLWAY_POOL
enum class Freeing : std::uint8_t { sync, deferred };                           ///< SPILLWAY_FREE
enum class Placement : std::uint8_t { order, use };  ///< SPILLWAY_PLACEMENT

struct AllocatorOptions {
  size_t device_bytes = 0;
  Pooling pooling = Pooling::adaptive;
  size_t limit = unlimited;
  std::optional<size_t> headroom;  ///< Automatic if empty.
  Freeing freeing = Freeing::sync;
  size_t initial_size = 0;
  std::optional<size_t> release_threshold;  ///< Automatic if empty.
  Placement placement = Placement::order;
};

/// PyTorch and CuPy empty their caches after an out-of-memory error and try again. So refusing them
/// first often avoids a spill.
enum class Refusal : std::uint8_t {
  never,
  if_due,  ///< See `sizing::refusal_is_due`.
  again,   ///< This is a retry, and the caller frees more after another refusal.
  done     ///< This is the last retry.
};

/// How long the caller says that a block will live. The values are those of spillway.h.
enum class Mode : std::uint8_t { automatic, persistent, dedicated };

/// The memory that a request gets in the automatic headroom, until something has spilled. The
/// driver can evict movable memory for a module, but can't export it.
enum class InHeadroom : std::uint8_t {
  plain,
  movable_if_small,
  movable,
  movable_early  ///< Also before the headroom, for a large request: see `sizing::room_for_modules`.
};

struct AllocOptions {
  Mode mode = Mode::automatic;
  bool unpooled = false;  ///< It gets a driver allocation of its own, which its free releases.
  bool during_capture = false;  ///< The driver may forbid it, so is asked even for cached memory.
  bool resident = false;        ///< It never spills, and may use the headroom.
  bool is_probe = false;        ///< It is in a resident window, so a refusal is no news.
  bool may_settle_for_less = false;  ///< It grows an arena, and would ask for less if refused.
  InHeadroom in_headroom = InHeadroom::movable_if_small;
  Refusal refusal = Refusal::never;
  SiteId site = no_site;
  Call call = Call::plain;
  StreamKey stream;  ///< Of a stream-ordered request.
};

/// Why a request with `resident` set has been refused.
inline constexpr const char* why_resident =
    "the buffers of a communication library, or of one that SPILLWAY_RULES makes resident, have to "
    "stay on the device";

struct Outcome {
  Status status = Status::out_of_memory;
  Address address = 0;
  size_t host_bytes = 0;         ///< Newly placed on the host.
  size_t demoted = 0;            ///< Of other blocks, which went to the host to make room for it.
  size_t initial_shortfall = 0;  ///< How much of SPILLWAY_INITIAL_POOL_SIZE didn't fit.
  bool refused_first = false;    ///< It could have spilled, but see `Refusal`.
  std::string why_not_spilled;   ///< For any other refusal.
};

}  // namespace spillway
