// Turns the rows of an allocation trace (SPILLWAY_TRACE, in RMM's CSV format) into the steps that
// `what_if` replays. `spillway replay` parses any unusual row in Python, and leaves the rest to
// these functions, which are ten times as fast.
#pragma once

#include <span>
#include <string_view>

#include "pools/replay/what_if.h"

namespace spillway {

struct TraceRow {
  std::uint64_t pointer;
  std::uint64_t bytes;  ///< 0 for a free.
  std::uint64_t line;
};

/// Parses lines from the start of `text` into `rows`, and removes them from `text`. Stops when
/// `rows` is full, or at the first line that isn't an allocation or a free exactly as Spillway and
/// RMM write it. `first_line` is the line number at which `text` starts. Returns the number of
/// rows.
size_t read_usual_rows(std::string_view& text, std::uint64_t first_line,
                       std::span<TraceRow> rows) noexcept;

/// The result of `pair_rows`.
struct Pairing {
  std::uint64_t steps = 0;  ///< How many steps were written.
  std::uint64_t peak_live = 0;
  std::uint64_t stray_frees = 0;  ///< Frees of pointers that aren't live, which get no step.
  std::uint64_t first_stray_line = 0;

  /// If `again.bytes` isn't 0, the trace is invalid and pairing stopped there: the row `again`
  /// allocates a pointer that is still live from the row `before`.
  TraceRow before{};
  TraceRow again{};
};

/// Matches each free with its allocation, and writes both to `steps`. Blocks that are still live at
/// the end of the trace get a free too, so `steps` must have room for two steps for each
/// allocation.
Pairing pair_rows(std::span<const TraceRow> rows, Step* steps);

}  // namespace spillway
