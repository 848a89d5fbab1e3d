// One link in a chain of libraries that find each other with RTLD_NEXT. Built twice.
#include <dlfcn.h>

/// The number of links from this one to the end of the chain.
extern "C" __attribute__((visibility("default"))) int links_from_here(int most) {
  auto* const next = reinterpret_cast<int (*)(int)>(dlsym(RTLD_NEXT, "links_from_here"));
  return next == nullptr || most == 1 ? 1 : 1 + next(most - 1);
}
