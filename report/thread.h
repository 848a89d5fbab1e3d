// Spillway's own threads.
#pragma once

#include <pthread.h>

#include <csignal>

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

}  // namespace spillway
