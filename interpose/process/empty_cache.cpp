#include "interpose/process/empty_cache.h"

#include "interpose/callers/running_python.h"
#include "interpose/process/library.h"

namespace spillway {
namespace {

/// Emptying the cache waits for the GPU. That wait would never end if a queued kernel were waiting
/// for something that this thread has yet to do, as a pipeline's posted receive can be. So Spillway
/// first waits by itself, for no longer than this.
constexpr std::chrono::seconds longest_wait_for_gpu{30};

constinit std::atomic<bool> is_queued{false};

void empty_cache_if_due() {
  if (Captures::any() ||
      !any_device([](Device& each) { return each.tensors().is_emptying_due(); })) {
    is_queued = false;
    return;
  }
  bool is_stuck = false;
  running_python::without_gil([&] {
    is_stuck = any_device(
        [](Device& each) { return !each.allocator().wait_for_work(longest_wait_for_gpu); });
  });
  if (is_stuck) {  // `is_queued` stays set, so that it never happens again.
    return log(LogLevel::warn,
               "the GPU was still busy after %d seconds, so PyTorch's cache is left as it is from "
               "now on; SPILLWAY_PLACEMENT=order avoids that wait",
               static_cast<int>(longest_wait_for_gpu.count()));
  }
  if (const NoCaptureGuard no_capture; no_capture) {
    // `torch.cuda.empty_cache` only calls this function. Python code could run the program's signal
    // handlers, whose exceptions must not be lost here.
    running_python::call("torch._C", "_cuda_emptyCache");
    log(LogLevel::info, "PyTorch has been asked to empty its cache");
    for_each_device([](Device& each) { each.tensors().note_emptied(); });
  }
  is_queued = false;
}

int run_pending_call(void* /*nothing*/) try {
  empty_cache_if_due();
  return 0;
} catch (const std::exception&) {
  is_queued = false;
  return 0;
}

}  // namespace

bool prepare_to_empty_cache() { return running_python::prepare_pending_calls(); }

void empty_cache_soon() noexcept {
  if (Captures::any() || is_queued.exchange(true)) return;
  if (!running_python::add_pending_call(run_pending_call)) is_queued = false;
}

}  // namespace spillway
