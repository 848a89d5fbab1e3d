#include "interpose/process/python_thread.h"

#include <memory>
#include <thread>

#include "interpose/callers/running_python.h"
#include "interpose/process/library.h"
#include "report/base/start_thread.h"

namespace spillway {
namespace {

void wait_while(const std::atomic<bool>& flag, std::chrono::milliseconds longest) {
  const Instant end = real_now() + longest;
  while (flag && real_now() < end) std::this_thread::sleep_for(std::chrono::microseconds(200));
}

struct Job {
  std::function<void()> work;
  std::atomic<bool>& is_running;
};

void* run_job(void* argument) {
  const std::unique_ptr<Job> job(static_cast<Job*>(argument));
  try {
    job->work();
  } catch (const std::exception&) {
    // The host is out of memory, and the program can do without the work.
  }
  job->is_running = false;
  return nullptr;
}

}  // namespace

bool PythonThread::start(std::function<void()> work) {
  auto job = std::make_unique<Job>(Job{std::move(work), is_running_});
  if (is_running_.exchange(true)) return false;
  if (!is_hold_queued_.exchange(true) &&
      !running_python::add_pending_call(hold_main_thread, this)) {
    is_hold_queued_ = false;
  } else if (start_thread(run_job, job.get()) == 0) {
    std::ignore = job.release();
    return true;
  }
  is_running_ = false;
  return false;
}

void PythonThread::wait_for_end(std::chrono::milliseconds longest) const {
  wait_while(is_running_, longest);
}

bool PythonThread::wait_until_main_thread_is_held(std::chrono::milliseconds longest) const {
  wait_while(is_hold_queued_, longest);
  return !is_hold_queued_;
}

int PythonThread::hold_main_thread(void* self) {
  auto& thread = *static_cast<PythonThread*>(self);
  thread.is_hold_queued_ = false;
  if (Library::running() == nullptr) return 0;  // A forked child lacks the thread.
  running_python::without_gil([&] { thread.wait_for_end(thread.longest_hold_); });
  return 0;
}

}  // namespace spillway
