// Spillway's own threads.
#pragma once

#include <pthread.h>

#include <csignal>
#include <cstring>

#include "report/log.h"

namespace spillway {

/// Returns 0 or an error number. The thread is detached, and blocks every signal, so that none
/// meant for the program is delivered to it.
inline int start_thread(void* (*body)(void*), void* argument) noexcept {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread{};
  const int error = pthread_create(&thread, nullptr, body, argument);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (error == 0) pthread_detach(thread);
  return error;
}

/// `loss` is what the user must do without if the thread can't start.
inline bool start_thread_or_warn(void* (*body)(void*), void* argument, const char* loss) noexcept {
  const int error = start_thread(body, argument);
  if (error != 0)
    log(LogLevel::warn, "%s, as a thread can't start: %s", loss, std::strerror(error));
  return error == 0;
}

}  // namespace spillway
