#include "interpose/callers.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

#include "report/unwinder.h"

namespace spillway {
namespace {

struct KnownLibrary {
  const char* pattern;  ///< For the file's name, or for its whole path if it starts with a star.
  Caller caller;
  const char* framework = nullptr;  ///< Its name, if it serves the program from a cache of its own.
};

constexpr std::array<KnownLibrary, 9> known_libraries{
    {{"libc10_cuda*", Caller::pytorch, "PyTorch"},
     {"*/cupy/cuda/memory.*", Caller::cupy, "CuPy"},
     {"libtensorflow_framework*", Caller::other, "TensorFlow"},
     {"xla_cuda_plugin*", Caller::other, "JAX"},
     {"librmm*", Caller::other, "RMM"},
     {"libnccl*", Caller::communication},
     {"libuct_cuda*", Caller::communication},
     {"libnvshmem*", Caller::communication},
     {"libmpi*", Caller::communication}}};

KnownLibrary library_at(const std::string& path) {
  const char* name = path.c_str() + (path.rfind('/') + 1);
  for (const KnownLibrary& known : known_libraries) {
    if (fnmatch(known.pattern, known.pattern[0] == '*' ? path.c_str() : name, 0) == 0) return known;
  }
  return {"", Caller::other};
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

std::set<std::string> frameworks_among(const std::vector<std::string>& modules) {
  std::set<std::string> frameworks;
  for (const std::string& path : modules) {
    if (const char* name = library_at(path).framework) frameworks.insert(name);
  }
  return frameworks;
}

Callers::Callers(RefuseFirst refuse_first)
    : refuse_first_(refuse_first),
      pytorch_has_a_cache_(!is_switched_on("PYTORCH_NO_CUDA_MEMORY_CACHING")) {}

Caller Callers::identify() {
  const std::lock_guard locked(mutex_);
  find_modules();
  if (known_code_.empty()) return Caller::other;
  std::array<Address, 24> frames{};  // Our own and the runtime's take about half of these.
  for (const Address frame : walk_with_libgcc(frames)) {
    for (const Code& code : known_code_) {
      if (frame - code.start < code.size) return code.caller;
    }
  }
  return Caller::other;
}

void Callers::find_modules() {
  if (modules_.refresh() != Modules::Change::none) is_up_to_date_ = false;
  if (is_up_to_date_) return;
  known_code_.clear();
  for (const Module& module : modules_.all()) {
    const Caller caller = library_at(module.name).caller;
    if (caller != Caller::other) known_code_.push_back({module.start, module.size, caller});
  }
  is_up_to_date_ = true;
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
