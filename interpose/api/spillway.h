/* Spillway's public API, for C and C++ programs that want to guide its allocator or read reports.
 *
 * A program that includes this header doesn't link against Spillway, and also runs without it. Each
 * function finds the library at run time. If Spillway isn't preloaded, the function does nothing,
 * and returns 0 or null. With glibc before 2.34, link with -ldl. */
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

/* Not part of the API. Stores the address of the library's function `name`, or null, in the
 * function pointer that `function` points to. The null handle is RTLD_DEFAULT, a name that strict C
 * modes don't define. */
static inline void spillway_internal_find(const char* name, void* function) {
  void* address = dlsym(NULL, name);
  if (address == NULL) dlerror();
  memcpy(function, &address, sizeof address);
}

/* Opens a mode scope. Until the matching spillway_pop_mode, the calling thread's allocations have
 * this mode:
 *
 *   SPILLWAY_MODE_AUTO        Spillway picks a pool by the allocation's size.
 *   SPILLWAY_MODE_PERSISTENT  For data that lasts, such as weights. Each allocation gets a cached
 *                             driver allocation of its own.
 *   SPILLWAY_MODE_DEDICATED   For huge temporaries. Each allocation gets a driver allocation of its
 *                             own, which is released when it is freed.
 *   SPILLWAY_MODE_RESIDENT    Nothing spills to the host, in nested scopes either: an allocation
 *                             that doesn't fit on the device fails.
 *
 * Scopes nest, and may be opened before the first CUDA call. */
static inline void spillway_push_mode(int mode) {
  void (*push)(int) = NULL;
  spillway_internal_find("spillway_push_mode", &push);
  if (push != NULL) push(mode);
}

/* Closes the calling thread's innermost mode scope. */
static inline void spillway_pop_mode(void) {
  void (*pop)(void) = NULL;
  spillway_internal_find("spillway_pop_mode", &pop);
  if (pop != NULL) pop();
}

/* Writes a JSON report to `buffer`, truncated and null-terminated as by snprintf, and returns the
 * full length without the terminator. With SPILLWAY_SCOPE_THREAD, the report's "streams" list only
 * the calling thread's entries. Returns 0 before the first CUDA call, or for an invalid scope. */
static inline size_t spillway_report(int scope, char* buffer, size_t size) {
  size_t (*report)(int, char*, size_t) = NULL;
  spillway_internal_find("spillway_report", &report);
  if (report != NULL) return report(scope, buffer, size);
  if (buffer != NULL && size > 0) buffer[0] = '\0';
  return 0;
}

/* Releases all of Spillway's idle cached memory to the driver, and returns how many bytes that was.
 * This call waits for the device. */
static inline size_t spillway_trim(void) {
  size_t (*trim)(void) = NULL;
  spillway_internal_find("spillway_trim", &trim);
  return trim != NULL ? trim() : 0;
}

/* Returns the CUmemoryPool that serves the current device under SPILLWAY_POOL=async. Returns null
 * under any other pool, or if no context is current. The program must not destroy the pool. */
static inline void* spillway_pool_handle(void) {
  void* (*pool_handle)(void) = NULL;
  spillway_internal_find("spillway_pool_handle", &pool_handle);
  return pool_handle != NULL ? pool_handle() : NULL;
}

/* NOLINTEND(modernize-use-nullptr) */

#endif
