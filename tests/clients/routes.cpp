// Allocates and frees 100 times by the route that its argument names, and prints how many of those
// requests reached the simulator. It is linked with -lcuda, and also built as a plugin.
#include <cstdint>
#include <string_view>

#include "tests/clients/thin_runtime.h"

extern "C" __attribute__((visibility("default"))) int allocate_by(const char* name) {
  const std::string_view route = name;
  const ThinRuntime cuda;
  auto* allocate = cuda.malloc;
  auto* release = cuda.free;
  if (route == "symbol") {
    allocate = cuMemAlloc_v2;
    release = cuMemFree_v2;
  } else if (route == "dlsym") {
    allocate = cuda.exported<decltype(cuMemAlloc_v2)>("cuMemAlloc_v2");
    release = cuda.exported<decltype(cuMemFree_v2)>("cuMemFree_v2");
  } else if (route == "default" || route == "next") {
    void* start = route == "next" ? RTLD_NEXT : RTLD_DEFAULT;
    allocate = reinterpret_cast<decltype(allocate)>(dlsym(start, "cuMemAlloc_v2"));
    release = reinterpret_cast<decltype(release)>(dlsym(start, "cuMemFree_v2"));
  } else if (route != "cuGetProcAddress") {
    return -1;
  }
  for (int request = 0; request < 100; ++request) {
    CUdeviceptr pointer = 0;
    cuda.check(allocate(&pointer, 1000));
    cuda.check(release(pointer));
  }
  return static_cast<int>(
      cuda.exported<std::uint64_t(const char*, int)>("simcuda_figure")("cuMemAlloc_v2", 0));
}

/// With a second argument, that plugin does the allocating.
int main(int argc, char** argv) {
  auto* allocate = allocate_by;
  if (argc == 3) {
    void* plugin = dlopen(argv[2], RTLD_NOW | RTLD_LOCAL);
    allocate = reinterpret_cast<decltype(allocate)>(dlsym(plugin, "allocate_by"));
  }
  std::printf("%d\n", argc >= 2 ? allocate(argv[1]) : -1);
}
