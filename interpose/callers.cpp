#include "interpose/callers.h"

#include <fnmatch.h>
#include <link.h>
#include <unwind.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

namespace spillway {
namespace {

struct KnownLibrary {
  const char* pattern;  ///< For the file's name, or for its whole path if it starts with a star.
  Caller caller;
};

constexpr std::array<KnownLibrary, 6> known_libraries{{{"libc10_cuda*", Caller::pytorch},
                                                       {"*/cupy/cuda/memory.*", Caller::cupy},
                                                       {"libnccl*", Caller::communication},
                                                       {"libuct_cuda*", Caller::communication},
                                                       {"libnvshmem*", Caller::communication},
                                                       {"libmpi*", Caller::communication}}};

Caller caller_at(const char* path) {
  const char* slash = std::strrchr(path, '/');
  const char* name = slash != nullptr ? slash + 1 : path;
  for (const auto& [pattern, caller] : known_libraries) {
    if (fnmatch(pattern, pattern[0] == '*' ? path : name, 0) == 0) return caller;
  }
  return Caller::other;
}

/// Our own frames and the runtime's take about half of these.
struct Stack {
  std::array<Address, 24> frames{};
  size_t depth = 0;
};

/// The compiler's own unwinder is linked in and hidden, so nothing has to be loaded for this.
Stack walk_stack() {
  Stack stack;
  const auto add_frame = [](_Unwind_Context* context, void* argument) {
    auto& [frames, depth] = *static_cast<Stack*>(argument);
    frames[depth++] = _Unwind_GetIP(context);
    return depth < frames.size() ? _URC_NO_REASON : _URC_END_OF_STACK;
  };
  _Unwind_Backtrace(add_frame, &stack);
  return stack;
}

template <class Visit>
void for_each_module(Visit visit) {
  const auto callback = [](dl_phdr_info* module, size_t /*size*/, void* argument) {
    return (*static_cast<Visit*>(argument))(*module) ? 0 : 1;
  };
  dl_iterate_phdr(callback, &visit);
}

/// The request that this thread was last refused first, and how often in a row.
struct Refused {
  int device = 0;
  size_t bytes = 0;
  unsigned times = 0;

  unsigned times_for(int asked_device, size_t asked_bytes) const {
    return device == asked_device && bytes == asked_bytes ? times : 0;
  }
};

thread_local Refused last_refused;

bool is_switched_on(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::strcmp(value, "0") != 0;
}

}  // namespace

Callers::Callers(RefuseFirst refuse_first)
    : refuse_first_(refuse_first),
      pytorch_has_a_cache_(!is_switched_on("PYTORCH_NO_CUDA_MEMORY_CACHING")) {}

Caller Callers::identify() {
  const std::lock_guard locked(mutex_);
  find_modules();
  if (known_code_.empty()) return Caller::other;
  for (const Address frame : walk_stack().frames) {
    for (const Code& code : known_code_) {
      if (frame - code.start < code.size) return code.caller;
    }
  }
  return Caller::other;
}

void Callers::find_modules() {
  std::uint64_t changes = 0;
  size_t modules = 0;
  for_each_module([&](const dl_phdr_info& module) {
    changes = module.dlpi_adds + module.dlpi_subs;
    ++modules;
    return changes != module_changes_seen_;
  });
  if (changes == module_changes_seen_) return;

  // The loader's lock is held during the walk, so nothing in it may throw.
  known_code_.clear();
  known_code_.reserve(modules);
  for_each_module([&](const dl_phdr_info& module) {
    const Caller caller = caller_at(module.dlpi_name);
    if (caller == Caller::other) return true;
    size_t size = 0;
    for (const auto& segment : std::span(module.dlpi_phdr, module.dlpi_phnum)) {
      if (segment.p_type == PT_LOAD) size = segment.p_vaddr + segment.p_memsz;
    }
    known_code_.push_back({module.dlpi_addr, size, caller});
    return known_code_.size() < modules;
  });
  module_changes_seen_ = changes;
  any_has_a_cache_ = std::ranges::any_of(
      known_code_, [&](const Code& code) { return retries_of(code.caller) > 0; });
}

unsigned Callers::retries_of(Caller caller) const noexcept {
  if (refuse_first_ == RefuseFirst::off) return 0;
  if (caller == Caller::cupy) return 2;  // It collects Python's garbage before the second.
  return caller == Caller::pytorch && pytorch_has_a_cache_ ? 1 : 0;
}

Terms Callers::terms_for(int device, size_t bytes) {
  const Caller caller = identify();
  unsigned retries = retries_of(caller);
  Terms terms{.unpooled = retries > 0, .resident = caller == Caller::communication};
  if (refuse_first_ == RefuseFirst::on) retries = std::max(retries, 1U);
  if (retries > 0) {
    const unsigned times = last_refused.times_for(device, bytes);
    terms.refusal = times == 0 ? Refusal::if_due : times < retries ? Refusal::again : Refusal::done;
  }
  return terms;
}

void Callers::note(const Outcome& outcome, int device, size_t bytes) noexcept {
  const unsigned times = outcome.refused_first ? last_refused.times_for(device, bytes) + 1 : 0;
  last_refused = {device, bytes, times};
}

}  // namespace spillway
