#include "interpose/library.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "report/base/background_thread.h"
#include "report/triggers/channel.h"
#include "report/triggers/on_signal.h"
#include "report/triggers/termination.h"

namespace spillway {
namespace {

/// For a fork: see `Modules`.
void hold_stack_walks() {
  if (Library* library = Library::running()) library->call_sites().walker.lock.lock();
}

void resume_stack_walks() {
  if (Library* library = Library::running()) library->call_sites().walker.lock.unlock();
}

/// Other libraries' destructors may still be to come, and what they free is no leak. A handler
/// that is registered now runs after all of them.
[[gnu::destructor]] void report_after_other_destructors() {
  if (Library::running() == nullptr) return;
  const auto report = [](int /*status*/, void* /*argument*/) {
    if (Library* library = Library::running()) library->report_at_exit();
  };
  if (on_exit(report, nullptr) != 0) report(0, nullptr);
}

}  // namespace

Library::Library()
    : settings_(Settings::read(environ)),
      reporter_(settings_.report, settings_.stacks,
                [this](Snapshot& snapshot) { describe(snapshot); }),
      callers_(settings_, call_sites().walker),
      registry_(settings_, reporter_, callers_, placer_) {
  set_log_level(settings_.log);
  for (const Settings::Problem& problem : settings_.problems) {
    log(LogLevel::warn, "%s. %s", problem.what.c_str(), problem.consequence.c_str());
  }
  if (const std::string why = call_sites().walker.why_slow(); !why.empty()) {
    log(LogLevel::warn,
        "%s, so SPILLWAY_STACKS uses the unwinder behind backtrace(), which is slower",
        why.c_str());
  }
  if (settings_.pool_yields_to_sanitizer) {
    log(LogLevel::warn,
        "pooling is off under compute-sanitizer, as slices would hide overruns from it; "
        "SPILLWAY_POOL=adaptive keeps it on");
  }
  if (!settings_.can_have_initial_size() && settings_.initial_pool_size.of(GiB) > 0) {
    log(LogLevel::warn,
        "SPILLWAY_INITIAL_POOL_SIZE is ignored, as only SPILLWAY_POOL=adaptive, async or mapped "
        "can divide it");
  }
  if (settings_.pool != Pooling::async && settings_.export_handle != ExportHandle::none) {
    log(LogLevel::warn, "SPILLWAY_EXPORT_HANDLE is ignored, as it is for SPILLWAY_POOL=async");
  }
}

Library* Library::start() {
  [[maybe_unused]] static const bool started = [] {
    pthread_atfork(hold_stack_walks, resume_stack_walks, disable_in_child);
    running_ = new Library;
    return true;
  }();
  return running();
}

void Library::begin_reporting() {
  if (reporting_.exchange(true)) return;
  // Even with no report to write, the signal mustn't start to kill the program.
  if (settings_.signal) report_on_signal(*settings_.signal, reporter_);
  report_on_request(reporter_);
  report_on_termination([](const Ending& ending) { return running()->report_ending(ending); });
  if (settings_.report && settings_.interval) {
    background::repeat(
        *settings_.interval, [this] { reporter_.write(Reason::interval); },
        "no reports at SPILLWAY_INTERVAL");
  }
}

std::string Library::report_ending(const Ending& ending) noexcept {
  callers_.first_refusals().explain_unanswered();
  std::string path = reporter_.write(ending);
  for_each_device([](Device& device) { device.finish_trace(); });
  return path;
}

void Library::report_at_exit() noexcept {
  if (!reporting_) return;
  wait_if_terminating();
  if (!call_sites().walker.lock.held_by_this_thread() && !any_device([](Device& device) {
        return device.allocator().arena().is_locked_by_this_thread();
      })) {
    report_ending({Reason::exit, "exit"});
    try {
      for_each_device([](Device& device) { device.suggest_placement(); });
    } catch (const std::bad_alloc&) {
      // The report has the same figures.
    }
  } else if (settings_.report) {
    log(LogLevel::warn,
        "no report, as a signal handler called exit while the figures were changing");
  }
  wait_if_terminating();
}

void Library::forget(CUcontext ended) {
  if (ended == nullptr) return;
  for (CUcontext green : registry_.greens_of(ended)) forget(green);
  captures_.forget(ended);
  natives_.forget(ended);
  cuda_streams_.forget(ended);
  ++handle_epoch;
  kernels_.forget_layouts();
  if (stand_ins_.forget(ended)) {
    WARN_ONCE(
        "a context has ended with stream-ordered blocks that had spilled or were placed by use; "
        "unlike a pool's own they are gone, and mustn't be used or freed");
  }
  imports_.forget(ended);
  registry_.forget(ended);
  exports_.prune_all();
}

void Library::describe(Snapshot& snapshot) {
  snapshot.settings = settings_.in_force;
  for (const std::string& framework :
       settings_.stacks > 0 ? callers_.frameworks() : std::set<std::string>()) {
    snapshot.notes.push_back(framework +
                             " is loaded and has a cache of its own, so its sites are where that "
                             "cache took a segment, and not where each array or tensor was made");
  }
  for (const std::string& pattern : callers_.unmatched_patterns()) {
    snapshot.notes.push_back("no library that was loaded at any request has matched '" + pattern +
                             "' of SPILLWAY_RULES");
  }
  for_each_device([&](Device& device) {
    snapshot.devices.push_back(device.snapshot(snapshot.detail, snapshot.wanted_stream));
  });
  std::ranges::sort(snapshot.devices, {},
                    [](const auto& device) { return device.identity.ordinal; });
}

void Library::disable_in_child() noexcept {
  running_ = nullptr;
  ++Registry::epoch;
  stop_reporting_on_signal();
  stop_reporting_on_request();
  background::close_descriptors();
}

}  // namespace spillway
