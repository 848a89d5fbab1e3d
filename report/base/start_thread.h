// Starts a thread of Spillway's own, which runs until the process ends.
#pragma once

#include <pthread.h>

#include <csignal>

namespace spillway {

/// The thread blocks every signal, so that it never gets one that is meant for the program. Returns
/// 0 or an error number.
inline int start_thread(void* (*run)(void*), void* argument) noexcept {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread{};
  const int error = pthread_create(&thread, nullptr, run, argument);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (error == 0) pthread_detach(thread);
  return error;
}

}  // namespace spillway
