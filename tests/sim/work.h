// Queued work. It runs as late as the API allows, so a caller that misses a wait corrupts data.
// Some waits for a flag on the host, so a caller that adds a wait hangs.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <thread>

#include "tests/sim/kernels.h"
#include "tests/sim/timing.h"

namespace sim {

/// Does its work and returns true, or returns false if it has to wait for the host.
using Step = std::function<bool()>;

struct Task;
using Tasks = std::vector<std::shared_ptr<Task>>;

struct Task {
  bool has_ended() const { return !step && end <= timing::now(); }

  Tasks after;
  Step step;       ///< Empty once it has run.
  double end = 0;  ///< By the modelled clock. It lies ahead while the task's moves are on the link.
};

struct Capture {
  CUstreamCaptureMode mode{};
  std::thread::id thread = std::this_thread::get_id();
  std::uint64_t id = 0;
  bool invalidated = false;
  std::vector<Step> steps;
  std::vector<std::shared_ptr<KernelNode>> kernels;
  size_t allocated = 0;
};

struct Stream {
  enum class Kind { legacy, per_thread, blocking, non_blocking };

  Context* context = nullptr;
  Kind kind{};
  bool destroyed = false;  ///< Its work goes on.
  std::thread::id thread = std::this_thread::get_id();
  Tasks last;
  std::optional<Capture> capture;
  bool has_frees = false;  ///< Some may be queued, for its next request to reuse.
};

std::list<Stream>& streams();

/// Also resolves the handles of the default streams, in the current context.
Stream& stream_of(CUstream handle);

/// What a handle means to the per-thread form of a call.
inline CUstream per_thread(CUstream handle) {
  return handle != nullptr ? handle : CU_STREAM_PER_THREAD;
}

struct Event {
  Context* context = nullptr;
  Tasks recorded;
};

std::map<CUevent, Event>& events();

/// What new work on the stream must follow.
Tasks predecessors(Stream& stream);
void enqueue(Stream& stream, Step step, const Tasks& also_after = {});

/// Runs what can run, and says whether that was everything.
bool advance(const Tasks& tasks);

/// Gives up the big lock while it waits. It moves the modelled clock on to the end of the tasks.
void finish(const Tasks& tasks);

/// From now on a thread runs work even while nothing waits for it, as a GPU does. XLA needs that,
/// as it waits for its host functions without a call to the driver.
void start_working_eagerly();

Tasks all_work(const Context& context);

/// The work that a free waits for: the owner's, and that of the contexts which can reach it.
Tasks work_that_reaches(Context& owner);

/// The calling thread's mode, as `cuThreadExchangeStreamCaptureMode` sets it.
CUstreamCaptureMode& capture_mode();

/// Fails a call such as `cuMemAlloc` where a capture forbids it, and invalidates that capture.
void require_no_strict_capture();

/// The same for a call that any capture in the context forbids, such as `cuCtxSynchronize`.
void require_no_capture(const Context& context);

}  // namespace sim
