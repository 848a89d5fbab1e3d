// The steps that are about the process: forks, libraries and cancelled threads.
#include <dlfcn.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <optional>
#include <thread>

#include "tests/differential/program.h"

namespace {

/// Even without Spillway, a child may inherit the loader's lock from a thread that is loading.
std::mutex loading;

bool load_and_unload() {
  void* library = dlopen("libresolv.so.2", RTLD_NOW);
  return library != nullptr && dlclose(library) == 0;
}

/// Returns the child's exit status, or nothing if it had to be killed. The child can't time itself,
/// as it may hang in a fork handler.
std::optional<int> wait_or_kill(pid_t child, std::chrono::seconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (std::chrono::steady_clock::now() < deadline) {
    if (int status = -1; waitpid(child, &status, WNOHANG) != 0) return status;
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
  return std::nullopt;
}

}  // namespace

void Program::load_a_library() {
  const std::lock_guard locked(loading);
  seen_.call("dlopen", load_and_unload() ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN);
}

void Program::fork_and_load() {
  const std::lock_guard locked(loading);
  const pid_t child = fork();
  if (child == 0) _exit(load_and_unload() ? 0 : 1);
  const bool may_hang = manners_.child_may_hang;
  const std::optional<int> status = wait_or_kill(child, std::chrono::seconds(may_hang ? 5 : 30));
  seen_.call("fork", static_cast<CUresult>(status.value_or(may_hang ? 0 : SIGKILL)));
}

void Program::allocate_in_a_cancelled_thread() {
  struct Request {
    CUcontext context;
    Block block;
    CUresult result = CUDA_ERROR_UNKNOWN;
  } request{places_[here_].context,
            {.serial = ++last_serial_,
             .size = any_size(),
             .owner = owner_of(here_),
             .home = here_,
             .stream = places_[here_].streams[0]}};
  const auto allocate = [](void* argument) -> void* {
    Request& own = *static_cast<Request*>(argument);
    pthread_cancel(pthread_self());
    // It may have the id of an ended thread whose capture still runs, which no seed decides.
    auto mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cuThreadExchangeStreamCaptureMode(&mode);
    cuCtxSetCurrent(own.context);
    own.result = cuMemAlloc_v2(&own.block.base, own.block.size);
    pthread_testcancel();
    return nullptr;
  };
  pthread_t thread{};
  void* ending = nullptr;
  if (pthread_create(&thread, nullptr, allocate, &request) == 0) pthread_join(thread, &ending);
  const bool is_made = seen_.call("pthread_cancel", request.result);
  seen_.see(ending == PTHREAD_CANCELED);
  if (is_made) keep(request.block);
}
