#include "report/output/diagnosis.h"

#include <algorithm>

#include "pools/core/sizing.h"
#include "report/base/text.h"

namespace spillway {
namespace {

/// One shortage, with the figures as they were before its request.
class Case {
 public:
  Case(const OomEvent& oom, const DeviceUsage& usage, const AllocatorOptions& options)
      : oom_(oom),
        usage_(usage),
        options_(options),
        live_(saturating_sub(usage.bytes_in_use.now, oom.spilled > 0 ? oom.request : 0)),
        spilled_(saturating_sub(usage.bytes_spilled.now, oom.spilled)),
        rise_(steady_rise(usage.timeline)) {
    for (const PoolUsage& pool : usage.pools) padding_ += pool.blocks.bytes_padding;
  }

  std::string figures() const {
    const auto part = [](size_t bytes, const char* what) {
      return bytes > 0 ? " (" + readable_size(bytes) + what + ')' : "";
    };
    return (oom_.request > 0 ? readable_size(oom_.request) + " was asked for; " : "") +
           readable_size(live_) + " was live" + part(spilled_, " of it spilled") + ", " +
           readable_size(usage_.bytes_idle) + " cached, " + readable_size(usage_.bytes_stranded) +
           " stranded between slices and " + readable_size(usage_.bytes_outside) +
           " held outside the pools";
  }

  /// If the request would have fitted but for what looks avoidable, the largest part of that is
  /// the cause. A little is always stranded, and a context alone holds some outside the pools.
  Diagnosis verdict() const {
    if (oom_.lacking == 0) return unknown();
    const size_t room = std::min(options_.limit, usage_.bytes_total);
    const auto if_over = [room](size_t bytes, size_t percent) {
      return bytes >= room / 100 * percent ? bytes : 0;
    };
    const size_t leaked = if_over(rise_.leaked(), 2);
    const size_t wasted = if_over(usage_.bytes_stranded + avoidable_padding(), 10);
    const size_t taken = if_over(room_beside(0) - room_beside(usage_.bytes_outside), 10);
    // A rise is measured over half of the run or more, so the leak may be twice as large.
    if (2 * leaked + wasted + taken < oom_.lacking + spilled_) return size();
    if (leaked >= std::max(wasted, taken)) return leak();
    return wasted >= taken ? fragmentation() : neighbour();
  }

 private:
  size_t avoidable_padding() const {
    const bool whole_pages =
        options_.pooling == Pooling::exclusive || options_.pooling == Pooling::off;
    return whole_pages ? padding_ : padding_in_modes();
  }

  size_t padding_in_modes() const {
    return usage_.pools.of(PoolKind::persistent).blocks.bytes_padding +
           usage_.pools.of(PoolKind::dedicated).blocks.bytes_padding;
  }

  size_t room_beside(size_t outside) const {
    return std::min(options_.limit, saturating_sub(usage_.bytes_total, outside));
  }

  std::string how_to_find_a_leak() const {
    return oom_.has_stacks
               ? "`spillway show` lists the call sites that hold the most, and `spillway diff` of "
                 "two reports names the one that grows"
               : "SPILLWAY_STACKS=16 records the call sites, and `spillway diff` of two reports "
                 "then names the one that grows";
  }

  std::string how_it_rose() const {
    return "the least that it held rose steadily, by " + readable_size(rise_.bytes) +
           ", which is " +
           (rise_.percent_kept == 0 ? "under 1" : std::to_string(rise_.percent_kept)) +
           "% of what it allocated meanwhile";
  }

  Diagnosis leak() const {
    return {"leak",
            {"this looks like a leak, unless the program means to keep it all: " + how_it_rose(),
             how_to_find_a_leak()}};
  }

  Diagnosis fragmentation() const {
    if (avoidable_padding() > usage_.bytes_stranded) {
      return {"fragmentation",
              {"this is fragmentation: rounding each block up to a page wastes " +
                   readable_size(avoidable_padding()),
               avoidable_padding() == padding_in_modes()
                   ? "blocks share pages only in auto mode; see SPILLWAY_MODE and SPILLWAY_RULES"
                   : "SPILLWAY_POOL=adaptive lets blocks share pages"}};
    }
    return {"fragmentation",
            {"this is fragmentation: there is room enough, but in gaps between live blocks, which "
             "can't move",
             how_to_close_gaps()}};
  }

  std::string how_to_close_gaps() const {
    constexpr const char* by_lifetime =
        "a persistent window or SPILLWAY_RULES keeps the blocks that last apart from those that "
        "don't";
    if (options_.pooling == Pooling::mapped) return by_lifetime;
    if (options_.pooling == Pooling::adaptive && options_.initial_size > 0) {
      return "a smaller SPILLWAY_INITIAL_POOL_SIZE lets more pages go back";
    }
    std::string advice =
        "SPILLWAY_POOL=mapped lets gaps go back, and SPILLWAY_POOL=exclusive gives each block a "
        "page that can go back by itself";
    // The driver rounds each of them up by half a granule, on average.
    const size_t rounding =
        usage_.pools.of(PoolKind::adaptive).blocks.number_allocs * (sizing::granule / 2);
    if (usage_.bytes_stranded < oom_.lacking + spilled_ + rounding) {
      advice +=
          ", but their rounding may take about " + readable_size(rounding) + "; " + by_lifetime;
    }
    return advice;
  }

  static Diagnosis neighbour() {
    return {"neighbour",
            {"a neighbour has the room: another process on the device, or else this one's own "
             "contexts, modules and graphs",
             "nvidia-smi lists the processes, and SPILLWAY_DEVICE_LIMIT in each divides the device "
             "among them"}};
  }

  Diagnosis size() const {
    std::string cause = "this is plain size: the program needs more at once than it has room for";
    if (2 * rise_.bytes >= oom_.lacking + spilled_)
      cause += ", unless it leaks fast: " + how_it_rose();
    return {"size", {cause, how_to_make_room()}};
  }

  std::string how_to_make_room() const {
    const size_t unused = usage_.bytes_total - usage_.bytes_outside;
    const size_t headroom = options_.headroom.value_or(0);
    if (options_.limit < saturating_sub(unused, headroom)) {
      return "a higher SPILLWAY_DEVICE_LIMIT would help, as the device has room for " +
             readable_size(unused);
    }
    if (headroom >= oom_.lacking + spilled_) return "a smaller SPILLWAY_HEADROOM would help";
    return "only a smaller problem or a larger device avoids it; SPILLWAY_SPILL and "
           "SPILLWAY_SPILL_LIMIT set how much may go to the host";
  }

  static Diagnosis unknown() {
    return {"unknown",
            {"these figures don't show why the driver refused",
             "nvidia-smi shows what else is on the device"}};
  }

  const OomEvent& oom_;
  const DeviceUsage& usage_;
  const AllocatorOptions& options_;
  size_t live_;
  size_t spilled_;
  Rise rise_;
  size_t padding_ = 0;
};

}  // namespace

/// The run is cut into parts of equally many allocations. The first is the program's start.
Rise steady_rise(std::span<const Sample> timeline) {
  constexpr size_t count = 8;
  constexpr size_t fewest_rises = 4;
  if (timeline.empty() || timeline.back().allocations < 2 * count) return {};
  struct Part {
    size_t low = unlimited;
    const Sample* last = nullptr;
  };
  std::array<Part, count> parts{};
  for (const Sample& sample : timeline) {
    Part& part = parts[saturating_sub(sample.allocations, 1) * count / timeline.back().allocations];
    part = {std::min(part.low, sample.bytes_in_use_low), &sample};
  }
  size_t first = count - 1;
  while (first > 1 && parts[first].last != nullptr && parts[first - 1].low < parts[first].low)
    --first;
  if (count - 1 - first < fewest_rises) return {};

  // A part's low is at its start, so the rise ends where the last part begins.
  const Sample& from = parts[first - 1].last != nullptr ? *parts[first - 1].last : timeline.front();
  const Sample& to = *parts[count - 2].last;
  const size_t bytes = parts.back().low - parts[first].low;
  const size_t allocated = std::max(to.bytes_allocated - from.bytes_allocated, bytes);
  return {bytes,
          static_cast<unsigned>(100 * static_cast<double>(bytes) / static_cast<double>(allocated)),
          bytes <= allocated / 8 || timeline.back().end - from.end >= std::chrono::minutes(5)};
}

Diagnosis diagnose(const OomEvent& oom, const DeviceUsage& usage, const AllocatorOptions& options) {
  const Case facts(oom, usage, options);
  Diagnosis diagnosis = facts.verdict();
  diagnosis.lines.insert(diagnosis.lines.begin(), facts.figures());
  return diagnosis;
}

}  // namespace spillway
