// Another interposer of `dlsym`. It finds the next one by version, starting from SEARCH_FROM, and
// says on stdout when it is asked for one of the simulator's calls.
#include <dlfcn.h>
#include <unistd.h>

#include <string_view>

#include "interpose/driver/next_dlsym.h"

#ifndef SEARCH_FROM
#define SEARCH_FROM RTLD_NEXT
#endif

extern "C" __attribute__((visibility("default"))) void* dlsym(void* handle,
                                                              const char* name) noexcept {
  const auto next =
      reinterpret_cast<spillway::DlsymFunction>(dlvsym(SEARCH_FROM, "dlsym", SPILLWAY_FIRST_GLIBC));
  if (std::string_view(name) == "simcuda_figure" && write(STDOUT_FILENO, "seen\n", 5) != 5)
    _exit(1);
  return next(handle, name);
}
