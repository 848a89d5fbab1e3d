#include "report/unwinder.h"

#include <dlfcn.h>
#include <unwind.h>

namespace spillway {

std::span<Address> walk_with_libgcc(std::span<Address> frames, Address last, size_t size) noexcept {
  struct Walk {
    std::span<Address> room;
    Address last;
    size_t size;
  } walk{frames, last, size};
  const auto add_frame = [](_Unwind_Context* context, void* argument) {
    auto& state = *static_cast<Walk*>(argument);
    const Address frame = _Unwind_GetIP(context);
    if (state.room.empty() || frame == 0) return _URC_END_OF_STACK;
    state.room.front() = frame;
    state.room = state.room.subspan(1);
    return frame - state.last < state.size ? _URC_END_OF_STACK : _URC_NO_REASON;
  };
  _Unwind_Backtrace(add_frame, &walk);
  return frames.first(frames.size() - walk.room.size());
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
