// What a request that cached memory can't serve asks for, and how it ends.
#pragma once

#include <string>

#include "pools/block.h"
#include "pools/page_source.h"

namespace spillway {

/// A caller with a cache of its own empties it when it is refused, and then asks again.
enum class Refusal : std::uint8_t {
  never,
  if_due,  ///< See `sizing::refusal_is_due`.
  again,   ///< This is a retry, and the caller frees more after another refusal.
  done     ///< This is the last retry.
};

/// How long the caller says that a block will live. The values are those of spillway.h.
enum class Mode : std::uint8_t { automatic, persistent, dedicated };

struct Terms {
  Mode mode = Mode::automatic;

  /// A source allocation of its own, which goes back when it is freed.
  bool unpooled = false;

  /// The source may forbid any allocation at present, and must be asked even if none is needed.
  bool needs_permission = false;

  /// It has to be on the device, so it may have the headroom and never spills.
  bool resident = false;

  /// The program shares memory with other processes, which evictable memory doesn't allow.
  bool may_be_exported = false;

  Refusal refusal = Refusal::never;
  SiteId site = no_site;
};

struct Outcome {
  Status status = Status::out_of_memory;
  Address address = 0;
  size_t host_bytes = 0;  ///< Newly placed on the host.
  size_t lacking = 0;     ///< What more room on the device it needed, once idle pages had gone.
  size_t initial_shortfall = 0;  ///< How much of the initial pool this request couldn't reserve.
  bool refused_first = false;    ///< It might have spilled, but `Terms::refusal` came first.
  std::string why_not_spilled;   ///< For any other refusal.
};

}  // namespace spillway
