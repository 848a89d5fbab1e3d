// Measures a job's pace, in launches a second. A launch returns before its kernel has run, but the
// driver's queue is short, so over whole steps a job launches exactly as fast as the GPU works.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>

#include "pools/base/clock.h"

namespace spillway {

/// A moment of a job, by the clock and by its launches.
struct JobTime {
  /// Whether the job has run for `times` seconds and for `times` steps since `start`. A step is
  /// taken to be a quarter longer than it was measured, as steps differ a little.
  bool has_run_since(const JobTime& start, unsigned times) const noexcept {
    return now - start.now >= times * std::chrono::seconds(1) &&
           launches - start.launches >= times * (step + step / 4);
  }

  Instant now;
  std::uint64_t launches = 0;
  std::uint64_t step = 0;  ///< How many launches make a step, or 0 while that is unknown.
};

/// How often a job has launched each of its kernels. Two paces can be compared only if their mixes
/// are alike: processing a prompt and decoding make about as many launches, but of other kernels.
class KernelMix {
 public:
  void add(std::uint64_t kernel) noexcept {
    ++counts_[kernel * 0x9E3779B97F4A7C15ULL >> 56];
    ++launches_;
  }
  std::uint64_t launches() const noexcept { return launches_; }

  /// Whether at least three quarters of the launches are of the same kernels.
  bool is_like(const KernelMix& other) const noexcept {
    double in_common = 0;
    for (size_t at = 0; at < counts_.size(); ++at) {
      in_common += std::min(share(at), other.share(at));
    }
    return in_common >= 0.75;
  }

 private:
  double share(size_t at) const noexcept { return counts_[at] / static_cast<double>(launches_); }

  std::array<std::uint32_t, 256> counts_{};  ///< By a hash of the kernel's handle.
  std::uint64_t launches_ = 0;
};

/// A stretch of the job that is a whole number of steps long, if the step is known.
struct PaceSample {
  double pace() const noexcept {
    return static_cast<double>(mix.launches()) / std::chrono::duration<double>(end - start).count();
  }

  Instant start;
  Instant end;
  bool is_whole_steps = false;
  KernelMix mix;
  std::uint64_t step = 0;  ///< In launches. Early in a run, an inner loop can pass for the step.
};

class PaceMeter {
 public:
  /// Long enough for the coarse clock, which ticks every 1 to 10 ms.
  static constexpr std::chrono::milliseconds shortest_sample{250};

  /// Counts a launch of `kernel`, which the program made at `time`.
  void count(std::uint64_t kernel, Instant time, std::uint64_t step) {
    constexpr size_t most_samples = 64;
    if (sample_.start == Instant()) {
      sample_.start = time;
      return;
    }
    sample_.mix.add(kernel);
    if (time - sample_.start < shortest_sample || (step > 0 && sample_.mix.launches() % step != 0))
      return;
    sample_.end = time;
    sample_.is_whole_steps = step > 0;
    sample_.step = step;
    if (finished_.size() == most_samples) finished_.erase(finished_.begin());
    finished_.push_back(std::exchange(sample_, {.start = time}));
  }

  /// Drops the current sample, because launches have gone uncounted.
  void interrupt() noexcept { sample_ = {}; }

  /// Returns the samples that have ended since the last call, oldest first.
  std::vector<PaceSample> take() noexcept { return std::exchange(finished_, {}); }

 private:
  PaceSample sample_;
  std::vector<PaceSample> finished_;
};

}  // namespace spillway
