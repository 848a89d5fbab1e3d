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
        spilled_(saturating_sub(usage.bytes_spilled.now, oom.spilled)) {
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
           " held outside the pools" +
           (oom_.tensors != nullptr
                ? part(oom_.tensors->bytes_in_use.now, " of what was live held PyTorch's tensors")
                : "");
  }

  /// If the request would have fitted but for what looks avoidable, the largest part of that is
  /// the cause. A little is always stranded, and a context alone holds some outside the pools.
  Diagnosis verdict() const {
    if (oom_.lacking == 0) return unknown();
    const size_t room = std::min(options_.limit, usage_.bytes_total);
    const auto if_over = [room](size_t bytes, size_t percent) {
      return bytes >= room / 100 * percent ? bytes : 0;
    };
    const size_t leaked =
        oom_.growth.verdict == Growth::Verdict::leak ? if_over(oom_.growth.bytes, 2) : 0;
    const size_t wasted =
        if_over(usage_.bytes_stranded + avoidable_padding() + gaps_between_tensors(), 10);
    const size_t taken = if_over(room_beside(0) - room_beside(usage_.bytes_outside), 10);
    // Growth is measured over half of the run or more, so the leak may be twice as large.
    if (2 * leaked + wasted + taken < oom_.lacking + spilled_) return size();
    if (2 * leaked >= std::max(wasted, taken)) return leak();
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

  size_t gaps_between_tensors() const {
    const TensorUsage* tensors = oom_.tensors;
    return tensors != nullptr && !tensors->is_expandable ? tensors->bytes_fragmented : 0;
  }

  std::string how_it_grew() const {
    return "the least that it held grew steadily, by " + readable_size(oom_.growth.bytes);
  }

  Diagnosis leak() const {
    return {
        "leak",
        "memory is leaking",
        {"this is a leak, unless the program means to keep it all: " + how_it_grew(),
         oom_.has_stacks ? "`spillway show` names the line that grows"
                         : "run it with `--stacks 32` (SPILLWAY_STACKS=32), and `spillway show` "
                           "names the line that grows"}};
  }

  Diagnosis fragmentation() const {
    const auto because = [](const std::string& reason, const std::string& remedy) {
      return Diagnosis{"fragmentation",
                       "free memory is fragmented",
                       {"this is fragmentation: " + reason, remedy}};
    };
    if (gaps_between_tensors() > usage_.bytes_stranded + avoidable_padding()) {
      return because(readable_size(gaps_between_tensors()) +
                         " of PyTorch's cache is free, but in gaps between live tensors",
                     "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True lets it reuse such gaps");
    }
    if (avoidable_padding() > usage_.bytes_stranded) {
      return because(
          "rounding each block up to a page wastes " + readable_size(avoidable_padding()),
          avoidable_padding() == padding_in_modes()
              ? "blocks share pages only in auto mode; see SPILLWAY_MODE and SPILLWAY_RULES"
              : "SPILLWAY_POOL=adaptive lets blocks share pages");
    }
    return because("there is room enough, but in gaps between live blocks, which can't move",
                   how_to_close_gaps());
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

  Diagnosis neighbour() const {
    return {"neighbour",
            "something else holds " + readable_size(usage_.bytes_outside) + " of the device",
            {"a neighbour has the room: another process on the device, or else this one's own "
             "contexts, modules and graphs",
             "nvidia-smi lists the processes, and SPILLWAY_DEVICE_LIMIT in each divides the device "
             "among them"}};
  }

  Diagnosis size() const {
    const size_t needed = live_ + oom_.request;
    const size_t room = saturating_sub(needed, oom_.lacking + spilled_);
    const std::string in_short = "the program needs " + readable_size(needed) +
                                 " at once and has room for " + readable_size(room);
    if (2 * oom_.growth.bytes < oom_.lacking + spilled_)
      return {"size", in_short, {in_short, how_to_make_room()}};
    return {"size",
            in_short,
            {in_short,
             how_it_grew() + ", as it does while a program loads its data or leaks; "
                             "`spillway show` of a later report tells which",
             how_to_make_room()}};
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
            "the driver refused it",
            {"these figures don't show why the driver refused",
             "nvidia-smi shows what else is on the device"}};
  }

  const OomEvent& oom_;
  const DeviceUsage& usage_;
  const AllocatorOptions& options_;
  size_t live_;
  size_t spilled_;
  size_t padding_ = 0;
};

}  // namespace

Diagnosis diagnose(const OomEvent& oom, const DeviceUsage& usage, const AllocatorOptions& options) {
  const Case facts(oom, usage, options);
  Diagnosis diagnosis = facts.verdict();
  diagnosis.lines.insert(diagnosis.lines.begin(), facts.figures());
  return diagnosis;
}

}  // namespace spillway
