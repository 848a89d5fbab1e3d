#include "interpose/process/library.h"

#include <pthread.h>
#include <unistd.h>
#include <unwind.h>

#include <algorithm>
#include <cstdlib>

#include "interpose/callers/arenas.h"
#include "interpose/callers/running_python.h"
#include "interpose/process/holder_search.h"
#include "interpose/process/limits.h"
#include "pools/heap/inspect.h"
#include "report/base/report_thread.h"
#include "report/output/live_page.h"
#include "report/triggers/channel.h"
#include "report/triggers/on_signal.h"
#include "report/triggers/termination.h"

namespace spillway {
namespace {

/// Initialises the copy of the unwinder that is linked into Spillway. A cancelled thread unwinds
/// through the hooks with the program's unwinder, which then calls into Spillway's copy. That copy
/// aborts unless it has been used before.
void prepare_own_unwinder() {
  _Unwind_Backtrace([](_Unwind_Context*, void*) { return _URC_END_OF_STACK; }, nullptr);
}

/// Whether this thread holds one of Spillway's locks. At the end of a process, that happens only in
/// a signal handler that has interrupted Spillway. Writing a report would then deadlock.
bool holds_a_lock() noexcept {
  return locks_held_by_this_thread > 0 || any_device([](Device& device) {
           return device.allocator().arena().is_locked_by_this_thread();
         });
}

/// Arranges for the final report. Other libraries' destructors may run after this one, and what
/// they free must not be reported as leaked. An exit handler that is registered now runs after all
/// of them.
[[gnu::destructor]] void report_after_other_destructors() {
  if (Library::running() == nullptr) return;
  const auto report = [](int status, void* /*argument*/) {
    if (status != 0) arenas::explain_failure();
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
      registry_(settings_, reporter_, callers_) {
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
  if (running() != nullptr || is_disabled()) return running();
  // These calls take the dynamic loader's locks, so they come before Spillway's own lock. A
  // thread that is waiting for Spillway's lock may hold the loader's.
  if (Settings::read(environ).stacks > 0) StackWalker::load_libunwind();
  SiteStats::is_interpreter_running = running_python::find_is_initialized();
  if (SiteStats::is_interpreter_running != nullptr) running_python::prepare_pending_calls();
  static constinit std::atomic<bool> watches_forks{false};
  if (!watches_forks.exchange(true)) pthread_atfork(nullptr, nullptr, forget_in_child);
  const ForkGuard no_fork;
  prepare_own_unwinder();
  static constinit Mutex starting;
  const LockGuard locked(starting);
  if (running() == nullptr) running_ = new Library;
  return running();
}

void Library::begin_reporting() {
  if (reporting_.exchange(true)) return;
  // Install the handler even if there is no report to write, or the signal would kill the program.
  if (settings_.signal) report_on_signal(*settings_.signal, reporter_);
  report_on_request(reporter_, {answer_limit_command, answer_holders_command});
  publish_live_page(reporter_.process(), [] {
    std::vector<DeviceSnapshot> devices;
    for_each_device([&](Device& device) { devices.push_back(device.totals()); });
    return devices;
  });
  report_on_termination({[](const Ending& ending) { return running()->report_ending(ending); },
                         holds_a_lock, settings_.report.has_value()});
  if (settings_.report && settings_.interval) {
    report_thread::repeat(
        *settings_.interval, [this] { reporter_.write(Reason::interval); },
        "no report will be written at SPILLWAY_INTERVAL");
  }
}

std::string Library::report_ending(const Ending& ending) noexcept {
  callers_.first_refusals().explain_unanswered();
  if (std::string_view(ending.cause) == "SIGABRT") arenas::explain_failure();
  std::string path = reporter_.write(ending);
  for_each_device([](Device& device) { device.finish_trace(); });
  return path;
}

void Library::report_at_exit() noexcept {
  if (!reporting_) return;
  wait_if_terminating();
  if (!holds_a_lock()) {
    report_ending({Reason::exit, "exit"});
    try {
      for_each_device([](Device& device) { device.suggest_placement(); });
    } catch (const std::bad_alloc&) {
      // The suggestion can be skipped, as the report has the same figures.
    }
  } else if (settings_.report) {
    log(LogLevel::warn,
        "no final report was written, because a signal handler called exit while Spillway was "
        "updating its statistics");
  }
  wait_if_terminating();
}

void Library::forget(CUcontext ended) {
  if (ended == nullptr) return;
  for (CUcontext green : registry_.greens_of(ended)) forget(green);
  captures_.forget(ended);
  natives_.forget(ended);
  pinned_.forget(ended);
  cuda_streams_.forget(ended);
  ++handle_epoch;
  launch_reader_.forget_layouts();
  imports_.forget(ended);
  registry_.forget(ended);
  const auto is_gone = [](Address block) {
    return !any_device(
        [&](Device& each) { return locate(each.allocator().arena(), block).has_value(); });
  };
  if (stand_ins_.forget(ended, is_gone)) {
    WARN_ONCE(
        "a context has ended with stream-ordered blocks that had spilled or were placed by use, "
        "and they have ended with it, so any use of them fails; such blocks outlive their context "
        "only in the sam tier, or in the managed tier from CUDA 13.0");
  }
  exports_.prune_all();
}

void Library::forget_cache_of_tensors(Address base, size_t size) {
  for_each_device([&](Device& device) { device.tensors().remove_pieces(base, size); });
}

void Library::describe(Snapshot& snapshot) {
  snapshot.settings = settings_.in_force;
  snapshot.framework_modules = callers_.frameworks();
  for (const auto& [path, name] : snapshot.framework_modules) snapshot.frameworks.insert(name);
  snapshot.host_memory = registry_.host_budget().held();
  snapshot.pinned = pinned_.describe();
  std::map<CUdevice, Device*> in_order;
  for_each_device([&](Device& device) { in_order[device.ordinal()] = &device; });
  for (const auto& [ordinal, device] : in_order) {
    snapshot.devices.push_back(device->snapshot(snapshot.detail, snapshot.wanted_account));
    cuda_streams_.update_names(snapshot.devices.back().usage.accounts);
  }
  add_notes(snapshot);
}

void Library::add_notes(Snapshot& snapshot) {
  for (const std::string& pattern : callers_.unmatched_patterns()) {
    snapshot.notes.push_back("no library that was loaded at any request has matched '" + pattern +
                             "' of SPILLWAY_RULES");
  }
  if (!call_sites().is_recording()) return;
  // PyTorch's sites are exact if PyTorch reports its tensors. They are also exact under its
  // `cudaMallocAsync` backend, where it has no cache and each tensor is a request of its own.
  const bool sees_tensors =
      Tensors::any() || std::ranges::none_of(snapshot.devices, [](const DeviceSnapshot& device) {
        const PerCall& calls = device.usage.calls;
        return device.usage.requests > 0 && calls[static_cast<size_t>(Call::async)].requests == 0;
      });
  for (const std::string& framework : snapshot.frameworks) {
    if (framework == "PyTorch" && sees_tensors) continue;
    if (framework == "JAX" && arenas::is_on_demand(arenas::Owner::jax)) continue;
    if (framework == "TensorFlow" && arenas::is_on_demand(arenas::Owner::tensorflow)) continue;
    snapshot.notes.push_back(
        framework +
        " is loaded and doesn't tell Spillway of its arrays or tensors, so its call sites show "
        "where "
        "its cache took a segment, and not where each array or tensor was made");
  }
  if (!other_nvtx_tool.empty()) {
    snapshot.notes.push_back("there are no NVTX ranges or names here, as " +
                             std::string(other_nvtx_tool) + " gets them (NVTX_INJECTION64_PATH)");
  }
}

/// Runs in the child after `fork`. If the parent hadn't started CUDA, the child can still use CUDA,
/// and starts a new `Library` when it does. Otherwise Spillway is disabled in the child, and closes
/// the descriptors that it has inherited.
void Library::forget_in_child() noexcept {
  const bool has_devices = any_device([](Device& /*device*/) { return true; });
  for_each_device([](Device& device) { device.stop_sharing_in_child(); });
  const Library* parent_library = running_.exchange(nullptr);
  if (parent_library == nullptr || !(parent_library->reporting_ || has_devices)) return;
  is_disabled_ = true;
  HostClaims::close_all_in_child();
  ++Registry::epoch;
  stop_reporting_on_signal();
  stop_reporting_on_request();
  close_live_page();
  report_thread::close_descriptors();
}

}  // namespace spillway
