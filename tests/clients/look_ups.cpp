// Prints what `dlsym` and `dlerror` answer, which a preload must not change. It is a program, and
// also a plugin that the program finds by its RPATH.
#include <dlfcn.h>

#include <cstdio>
#include <initializer_list>

namespace {

void look_up(const char* where, void* handle, const char* name) {
  const bool found = dlsym(handle, name) != nullptr;
  std::printf("%s %s: %s, %s\n", where, name, found ? "found" : "missing",
              dlerror() != nullptr ? "error" : "no error");
}

void look_for_the_driver(const char* where, void* handle) {
  for (const char* name : {"cuInit", "cuMemAlloc_v2", "cuGetProcAddress_v2", "cuNothing"}) {
    look_up(where, handle, name);
  }
}

}  // namespace

/// The plugin is loaded RTLD_LOCAL, so only a search that starts from it finds its back end.
extern "C" __attribute__((visibility("default"))) void cudnnCreate() {
  look_up("plugin", RTLD_DEFAULT, "cudnnCreate");
  look_up("plugin's next", RTLD_NEXT, "links_from_here");
}

int main() {
  look_for_the_driver("no driver", RTLD_DEFAULT);
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL);
  void* plugin = dlopen("liblook_ups.so", RTLD_NOW | RTLD_LOCAL);
  if (driver == nullptr || plugin == nullptr) return std::puts(dlerror());
  look_for_the_driver("driver", driver);
  look_for_the_driver("process", RTLD_DEFAULT);
  look_up("process", RTLD_DEFAULT, "cudnnCreate");
  reinterpret_cast<void (*)()>(dlsym(plugin, "cudnnCreate"))();

  const auto links = reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "links_from_here"));
  std::printf("%d links\n", links != nullptr ? links(10) : 0);
}
