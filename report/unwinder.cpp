#include "report/unwinder.h"

#include <dlfcn.h>
#include <unwind.h>

namespace spillway {

std::span<Address> walk_with_libgcc(std::span<Address> frames) noexcept {
  std::span<Address> rest = frames;
  const auto add_frame = [](_Unwind_Context* context, void* argument) {
    auto& room = *static_cast<std::span<Address>*>(argument);
    const Address frame = _Unwind_GetIP(context);
    if (room.empty() || frame == 0) return _URC_END_OF_STACK;
    room.front() = frame;
    room = room.subspan(1);
    return _URC_NO_REASON;
  };
  _Unwind_Backtrace(add_frame, &rest);
  return frames.first(frames.size() - rest.size());
}

/// It exports `_Unwind_*` too, and would take over the program's exceptions if it were global.
bool Libunwind::open(std::string& why_not) {
  // It takes a mutex as a thread ends, later than the sanitizer can bear.
  if (dlsym(RTLD_DEFAULT, "__tsan_init") != nullptr) {
    why_not = "it would crash ThreadSanitizer";
    return false;
  }
  if (void* library = dlopen("libunwind.so.8", RTLD_NOW | RTLD_LOCAL)) {
    backtrace_ = reinterpret_cast<decltype(backtrace_)>(dlsym(library, "unw_backtrace"));
  }
  if (const char* error = backtrace_ == nullptr ? dlerror() : nullptr) why_not = error;
  return backtrace_ != nullptr;
}

}  // namespace spillway
