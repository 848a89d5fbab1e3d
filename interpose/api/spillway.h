/* For programs that want to ask Spillway things. A program that includes this header needs nothing
 * of Spillway's to link or run: without the preload, each call does nothing and returns 0.
 * Before glibc 2.34, link with -ldl. */
#ifndef SPILLWAY_H
#define SPILLWAY_H

#include <dlfcn.h>
#include <stddef.h>
#include <string.h>

/* NOLINTBEGIN(modernize-use-nullptr): this is C too. */

enum { SPILLWAY_SCOPE_PROCESS = 0, SPILLWAY_SCOPE_THREAD = 1 };
enum {
  SPILLWAY_MODE_AUTO = 0,
  SPILLWAY_MODE_PERSISTENT = 1,
  SPILLWAY_MODE_DEDICATED = 2,
  SPILLWAY_MODE_RESIDENT = 3
};

/* Not part of the interface. Stores the library's function, or null, in the pointer at `function`.
 * The null handle is RTLD_DEFAULT, which strict C modes hide. */
static inline void spillway_internal_find(const char* name, void* function) {
  void* address = dlsym(NULL, name);
  if (address == NULL) dlerror();
  memcpy(function, &address, sizeof address);
}

/* Opens a window in which the calling thread's allocations have one of the modes above. ModeScopes
 * nest, and may open before the first CUDA call. Nothing spills anywhere inside a resident one: a
 * request that doesn't fit the device is refused. */
static inline void spillway_push_mode(int mode) {
  void (*push)(int) = NULL;
  spillway_internal_find("spillway_push_mode", &push);
  if (push != NULL) push(mode);
}

/* Closes the calling thread's innermost window. */
static inline void spillway_pop_mode(void) {
  void (*pop)(void) = NULL;
  spillway_internal_find("spillway_pop_mode", &pop);
  if (pop != NULL) pop();
}

/* Writes a JSON report as snprintf would, and returns its full length. SPILLWAY_SCOPE_THREAD lists
 * only the calling thread's streams. Returns 0 before the first CUDA call, or for another scope. */
static inline size_t spillway_report(int scope, char* buffer, size_t size) {
  size_t (*report)(int, char*, size_t) = NULL;
  spillway_internal_find("spillway_report", &report);
  if (report != NULL) return report(scope, buffer, size);
  if (buffer != NULL && size > 0) buffer[0] = '\0';
  return 0;
}

/* Returns all idle pages to the driver, and says how many bytes they held. Waits for the device. */
static inline size_t spillway_trim(void) {
  size_t (*trim)(void) = NULL;
  spillway_internal_find("spillway_trim", &trim);
  return trim != NULL ? trim() : 0;
}

/* The current device's CUmemoryPool under SPILLWAY_POOL=async. Null under any other pool, or with
 * no current context. The program mustn't destroy it. */
static inline void* spillway_pool_handle(void) {
  void* (*pool_handle)(void) = NULL;
  spillway_internal_find("spillway_pool_handle", &pool_handle);
  return pool_handle != NULL ? pool_handle() : NULL;
}

/* NOLINTEND(modernize-use-nullptr) */

#endif
