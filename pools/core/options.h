// The options of a device's allocator (`AllocatorOptions`) and of one request (`AllocOptions`), and
// the result of a request (`Outcome`).
#pragma once

#include <optional>
#include <string>

#include "pools/core/block.h"

namespace spillway {

enum class Pooling : std::uint8_t { adaptive, exclusive, off, async, mapped };  ///< SPILLWAY_POOL
enum class Freeing : std::uint8_t { sync, deferred };                           ///< SPILLWAY_FREE
enum class Placement : std::uint8_t { automatic, order, use };  ///< SPILLWAY_PLACEMENT

struct AllocatorOptions {
  size_t device_bytes = 0;
  Pooling pooling = Pooling::adaptive;
  size_t limit = unlimited;
  std::optional<size_t> headroom;  ///< Automatic if empty.
  Freeing freeing = Freeing::sync;
  size_t initial_size = 0;
  std::optional<size_t> release_threshold;  ///< Automatic if empty.
  Placement placement = Placement::order;
  bool shares = false;  ///< SPILLWAY_SHARE
};

/// Whether a request that doesn't fit should get an out-of-memory error before it may spill.
/// PyTorch and CuPy empty their caches after that error and try again, so refusing them first often
/// avoids a spill.
enum class Refusal : std::uint8_t {
  never,   ///< The request spills without being refused first.
  if_due,  ///< A first attempt, which is refused if `sizing::refusal_is_due`.
  again,   ///< A retry by a caller that will free more if it is refused again.
  done     ///< The caller's last retry, which is not refused first.
};

/// How long the caller says that a block will live. The values are those of spillway.h.
enum class Mode : std::uint8_t { automatic, persistent, dedicated };

/// Which kind of memory a request gets when it fits only by using the automatic headroom, which is
/// allowed until something has spilled. The headroom is device memory kept free for modules and
/// kernels' local memory. Movable memory can be evicted when a module needs the room, but can't be
/// exported by IPC. Plain memory can be exported, but can't be evicted.
enum class InHeadroom : std::uint8_t {
  plain,
  movable_if_small,  ///< Movable only if the request is smaller than the headroom.
  movable,

  /// As `movable`, but a large request gets movable memory even before it reaches the headroom. See
  /// `sizing::room_for_modules`.
  movable_early
};

struct AllocOptions {
  Mode mode = Mode::automatic;

  /// The request gets a driver allocation of its own, which is released when the block is freed.
  bool unpooled = false;

  /// A stream capture is running and may forbid allocation, so the driver is asked even if cached
  /// memory could serve the request.
  bool during_capture = false;

  /// The request never spills, and may use the headroom.
  bool resident = false;

  /// The caller is testing what fits, as in a resident mode scope. It expects refusals, so they are
  /// not reported as failures.
  bool expects_refusal = false;

  /// The caller is growing its own arena, as ONNX Runtime does, and would ask for less if refused.
  bool may_settle_for_less = false;

  /// The request should get movable memory even where it fits the device. The slow path sets this,
  /// under SPILLWAY_PLACEMENT=auto once something has spilled.
  bool prefers_movable = false;

  InHeadroom in_headroom = InHeadroom::movable_if_small;
  Refusal refusal = Refusal::never;
  SiteId site = no_site;
  Call call = Call::plain;
  StreamKey stream;  ///< Set only for a stream-ordered request.
};

/// Why a request with `resident` set has been refused.
inline constexpr const char* why_resident =
    "the buffers of a communication library, or of one that SPILLWAY_RULES makes resident, have to "
    "stay on the device";

struct Outcome {
  Status status = Status::out_of_memory;
  Address address = 0;
  size_t host_bytes = 0;         ///< Bytes that this request has newly placed on the host.
  size_t demoted = 0;            ///< Bytes of other blocks moved to the host to make room.
  size_t initial_shortfall = 0;  ///< How much of SPILLWAY_INITIAL_POOL_SIZE didn't fit.
  bool refused_first = false;    ///< Refused although it could have spilled: see `Refusal`.
  std::string why_not_spilled;   ///< After any other refusal, why it couldn't spill.
};

}  // namespace spillway
