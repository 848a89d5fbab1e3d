#include "interpose/process/device_thread.h"

#include <cstdlib>
#include <cstring>
#include <thread>

#include "interpose/process/empty_cache.h"
#include "interpose/process/library.h"
#include "interpose/process/limits.h"
#include "report/base/start_thread.h"

namespace spillway {
namespace {

using namespace std::chrono_literals;

/// A look checks for a cache that the program has stopped using. Every second look is also a sweep.
constexpr auto between_looks = 500ms;

/// A round reads the log of uses, and plans new moves where memory is placed by use.
constexpr auto between_rounds = 100ms;

/// Asking the driver what other processes use is slow, so only some rounds do it.
constexpr auto between_observations = 7 * between_rounds;

/// While moves are on their way, their fence is polled this often at first, and then ever less
/// often.
constexpr std::chrono::milliseconds first_poll = 1ms;

constinit std::atomic<unsigned> threads_at_work{0};
constinit std::atomic<bool> is_exiting{false};

/// Work stops during a stream capture, which a wait would invalidate. It also stops while a context
/// is being destroyed, as that waits for the program's work.
bool may_continue() {
  return !is_exiting && !Captures::any() && !context_lifetimes.is_any_thread_destroying();
}

/// Runs at exit. A thread may be stuck behind work that will never end, or behind a lock that the
/// exiting thread holds, so the wait is limited.
void stop_device_threads() {
  is_exiting = true;
  const auto deadline = std::chrono::steady_clock::now() + 1s;
  while (threads_at_work > 0 && Library::running() != nullptr &&
         std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(100us);
  }
}

class DeviceThread {
 public:
  DeviceThread(Device& device, HostBudget* host_budget)
      : device_(device),
        host_budget_(host_budget),
        clock_(device.clock()),
        next_look_(clock_.now() + between_looks) {}

  [[noreturn]] void run() {
    pthread_setname_np(pthread_self(), "spillway-device");
    for (;;) {
      ++threads_at_work;
      const Instant next = is_exiting ? clock_.now() + 1h : work_without_throwing();
      --threads_at_work;
      clock_.sleep_until(next, device_.alarm());
    }
  }

 private:
  Instant work_without_throwing() try { return work(); } catch (const std::bad_alloc&) {
    return clock_.now() + between_looks;  // What was due is still there then.
  }

  /// Does what is due, and returns when more will be. The log of uses is read whenever the thread
  /// wakes, as the alarm rings when the log is filling up.
  Instant work() {
    device_.tensors().relog_tensors_if_due();
    const JobTime time = device_.uses().catch_up(clock_.now());
    if (clock_.now() >= next_look_) look();
    limit_keeper_.work(may_continue);
    if (clock_.now() >= next_round_) run_round(time);
    const bool needs_rounds = device_.placement() == Placement::use || device_.shares() ||
                              device_.uses().log.is_watching() || is_placing_;
    const Instant next = needs_rounds ? std::min(next_look_, next_round_) : next_look_;
    const bool is_moving = device_.allocator().advance_moves(may_continue);
    poll_ = is_moving ? std::clamp(2 * poll_, first_poll, between_rounds) : 0ms;
    return is_moving ? std::min(next, clock_.now() + poll_) : next;
  }

  void look() {
    const bool is_sweep = ++looks_ % 2 == 0;
    if (is_sweep) device_.allocator().sweep(may_continue);
    if (!is_exiting) device_.allocator().release_cache_if_unused(may_continue);
    if (is_sweep && !is_exiting && host_budget_ != nullptr) host_budget_->refresh();
    next_look_ = clock_.now() + between_looks;
  }

  void run_round(const JobTime& time) {
    const DeviceAllocator::Shortfall shortfall = device_.allocator().shortfall();
    is_placing_ = shortfall.is_placed_by_use;
    if (is_placing_ && may_continue()) {
      if (Tensors::any() && prepare_to_empty_cache()) {
        device_.tensors().review_cache(time, shortfall);
      }
      const bool observe = clock_.now() >= next_observation_;
      if (observe) next_observation_ = clock_.now() + between_observations;
      device_.allocator().place_by_use(time, observe, may_continue);
    }
    next_round_ = clock_.now() + between_rounds;
  }

  Device& device_;
  HostBudget* host_budget_;
  Clock& clock_;
  LimitKeeper limit_keeper_{device_};
  bool is_placing_ = false;  ///< See `Shortfall::is_placed_by_use`.
  unsigned looks_ = 0;
  Instant next_look_;
  Instant next_round_;
  Instant next_observation_;
  std::chrono::milliseconds poll_{0};
};

}  // namespace

void start_device_thread(Device& device, HostBudget* host_budget) {
  static const bool stops_at_exit = std::atexit(stop_device_threads) == 0;
  if (!stops_at_exit) return;
  auto thread = std::make_unique<DeviceThread>(device, host_budget);
  const auto run = [](void* self) -> void* {
    const std::unique_ptr<DeviceThread> owned(static_cast<DeviceThread*>(self));
    owned->run();
  };
  if (const int error = start_thread(run, thread.get())) {
    WARN_ONCE(
        "idle pages will be returned to the driver only during the program's own CUDA calls, and "
        "memory won't be moved according to its use, because Spillway can't start a thread: %s",
        std::strerror(error));
  } else {
    std::ignore = thread.release();
  }
}

}  // namespace spillway
