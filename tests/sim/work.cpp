#include "tests/sim/work.h"

#include <algorithm>

#include "tests/sim/pool.h"

namespace sim {
namespace {

template <class Forbids>
void invalidate_captures(CUresult result, Forbids forbids) {
  bool allowed = true;
  for (Stream& stream : streams()) {
    if (!stream.capture || !forbids(stream)) continue;
    stream.capture->invalidated = true;
    allowed = false;
  }
  require(allowed, result);
}

/// The legacy stream and the blocking ones wait for each other.
bool are_ordered(const Stream& one, const Stream& other) {
  return one.context == other.context &&
         (one.kind == Stream::Kind::legacy || other.kind == Stream::Kind::legacy) &&
         one.kind != Stream::Kind::non_blocking && other.kind != Stream::Kind::non_blocking;
}

template <class Wanted>
Tasks last_tasks(Wanted wanted) {
  Tasks tasks;
  for (const Stream& stream : streams()) {
    for (const auto& task : stream.last) {
      if (!task->has_ended() && wanted(stream)) tasks.push_back(task);
    }
  }
  return tasks;
}

/// Returns false if the task has to wait for the host. A task ends with the last move that it or
/// any task before it has queued on the link.
bool run(Task& task) {
  const double link_before = timing::link_idle_at();
  if (!task.step()) return false;
  double end = timing::link_idle_at() > link_before ? timing::link_idle_at() : 0;
  for (const auto& earlier : task.after) end = std::max(end, earlier->end);
  task = {.end = end};
  return true;
}

}  // namespace

std::list<Stream>& streams() {
  static auto* all = new std::list<Stream>;
  return *all;
}

std::map<CUevent, Event>& events() {
  static auto* all = new std::map<CUevent, Event>;
  return *all;
}

Stream& stream_of(CUstream handle) {
  if (handle != nullptr && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) {
    const auto found = std::ranges::find_if(streams(), [&](Stream& stream) {
      return reinterpret_cast<CUstream>(&stream) == handle && !stream.destroyed;
    });
    require(found != streams().end(), CUDA_ERROR_INVALID_HANDLE);
    return *found;
  }
  const Stream wanted{&current_context(), handle == CU_STREAM_PER_THREAD ? Stream::Kind::per_thread
                                                                         : Stream::Kind::legacy};
  const auto found = std::ranges::find_if(streams(), [&](const Stream& stream) {
    return stream.context == wanted.context && stream.kind == wanted.kind &&
           (stream.kind == Stream::Kind::legacy || stream.thread == wanted.thread);
  });
  return found != streams().end() ? *found : streams().emplace_back(wanted);
}

Tasks predecessors(Stream& stream) {
  invalidate_captures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                      [&](const Stream& other) { return &other == &stream; });
  invalidate_captures(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                      [&](const Stream& other) { return are_ordered(stream, other); });
  return last_tasks(
      [&](const Stream& other) { return &other == &stream || are_ordered(stream, other); });
}

void enqueue(Stream& stream, Step step, const Tasks& also_after) {
  if (stream.capture) {
    require(!stream.capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    stream.capture->steps.push_back(std::move(step));
    return;
  }
  Tasks after = predecessors(stream);
  after.insert(after.end(), also_after.begin(), also_after.end());
  stream.last = {std::make_shared<Task>(Task{std::move(after), std::move(step)})};
}

bool advance(const Tasks& tasks) {
  for (Tasks pending = tasks; !pending.empty();) {
    Task& task = *pending.back();
    const auto waiting =
        std::ranges::find_if(task.after, [](auto& other) { return !!other->step; });
    if (waiting != task.after.end()) {
      pending.push_back(*waiting);
      continue;
    }
    if (task.step && !run(task)) return false;
    pending.pop_back();
  }
  return true;
}

void finish(const Tasks& tasks) {
  while (!advance(tasks)) {
    big_lock().unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    big_lock().lock();
  }
  for (const auto& task : tasks) timing::wait_until(task->end);
  Pool::release_excess();
}

void start_working_eagerly() {
  std::thread([] {
    for (;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
      const std::lock_guard locked(big_lock());
      for (const Stream& stream : streams()) advance(stream.last);
    }
  }).detach();
}

Tasks all_work(const Context& context) {
  return last_tasks([&](const Stream& stream) { return stream.context->is_part_of(context); });
}

Tasks work_that_reaches(Context& owner) {
  return last_tasks([&](const Stream& stream) {
    return stream.context->is_part_of(owner) || stream.context->owner().reachable.contains(&owner);
  });
}

CUstreamCaptureMode& capture_mode() {
  thread_local CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  return mode;
}

void require_no_strict_capture() {
  if (capture_mode() == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  invalidate_captures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [](const Stream& stream) {
    const Capture& capture = *stream.capture;
    if (capture.thread == std::this_thread::get_id()) {
      return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    }
    return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
           capture_mode() == CU_STREAM_CAPTURE_MODE_GLOBAL;
  });
}

void require_no_capture(const Context& context) {
  invalidate_captures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                      [&](const Stream& stream) { return stream.context->is_part_of(context); });
}

}  // namespace sim
