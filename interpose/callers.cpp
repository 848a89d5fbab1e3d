#include "interpose/callers.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

#include "interpose/windows.h"
#include "report/unwinder.h"

namespace spillway {
namespace {

struct KnownLibrary {
  const char* pattern;
  Caller caller;
  const char* framework = nullptr;  ///< Its name, if it serves the program from a cache of its own.
};

constexpr std::array<KnownLibrary, 10> known_libraries{
    {{"libc10_cuda*", Caller::pytorch, "PyTorch"},
     {"*/cupy/cuda/memory.*", Caller::cupy, "CuPy"},
     {"*/cupy/_core/dlpack.*", Caller::cupy_dlpack},
     {"libtensorflow_framework*", Caller::other, "TensorFlow"},
     {"xla_cuda_plugin*", Caller::other, "JAX"},
     {"librmm*", Caller::other, "RMM"},
     {"libnccl*", Caller::nccl},
     {"libuct_cuda*", Caller::communication},
     {"libnvshmem*", Caller::communication},
     {"libmpi*", Caller::communication}}};

/// A pattern is for the file's name, or for its whole path if it has a slash.
bool matches(const char* pattern, const std::string& path) {
  const size_t start = std::strchr(pattern, '/') != nullptr ? 0 : path.rfind('/') + 1;
  return fnmatch(pattern, path.c_str() + start, 0) == 0;
}

KnownLibrary library_at(const std::string& path) {
  for (const KnownLibrary& known : known_libraries) {
    if (matches(known.pattern, path)) return known;
  }
  return {"", Caller::other};
}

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

Callers::Callers(const Settings& settings)
    : settings_(settings),
      matched_(settings.rules.size()),
      pytorch_has_a_cache_(!is_switched_on("PYTORCH_NO_CUDA_MEMORY_CACHING")),
      always_matter_(settings_name_callers()) {}

/// A communication library mustn't get a mapped block, even as its first. And a retry has to be
/// seen even if the cache can serve it.
bool Callers::settings_name_callers() const noexcept {
  return settings_.mode != Mode::automatic || !settings_.rules.empty() ||
         settings_.pool == Pooling::mapped || settings_.refuse_first == RefuseFirst::on;
}

Callers::Identity Callers::identify() {
  const std::lock_guard locked(mutex_);
  find_modules();
  Identity found;
  if (known_code_.empty()) return found;
  std::array<Address, 24> frames{};  // Our own and the runtime's take about half of these.
  // What the program asks for in a library's callback is the program's, and follows no rule beyond.
  bool rules_apply = true;
  const Code last = any_is_built_in_ ? Code{} : program_;
  for (const Address frame : walk_with_libgcc(frames, last.start, last.size)) {
    for (const auto& [start, size, identity] : known_code_) {
      if (frame - start >= size) continue;
      if (found.caller == Caller::other) found.caller = identity.caller;
      if (rules_apply && !found.mode) found.mode = identity.mode;
      if (rules_apply && identity.resident) found.resident = true;
    }
    if (frame - program_.start < program_.size) rules_apply = false;
  }
  found.resident |= found.caller == Caller::communication || found.caller == Caller::nccl;
  return found;
}

void Callers::find_modules() {
  if (modules_.refresh() != Modules::Change::none) is_up_to_date_ = false;
  if (is_up_to_date_) return;
  known_code_.clear();
  any_is_built_in_ = false;
  bool any_has_a_cache = false;
  for (const Module& module : modules_.all()) {
    const Code code{module.start, module.size, identity_of(module)};
    const auto& [caller, mode, resident] = code.identity;
    if (module.name.empty()) program_ = code;
    if (caller != Caller::other || mode || resident) known_code_.push_back(code);
    any_is_built_in_ |= caller != Caller::other;
    any_has_a_cache |= retries_of(caller) > 0;
  }
  is_up_to_date_ = true;
  always_matter_ = any_has_a_cache || settings_name_callers();
}

Callers::Identity Callers::identity_of(const Module& module) {
  Identity identity{library_at(module.name).caller};
  if (settings_.rules.empty() || module.holds(reinterpret_cast<Address>(&matches))) return identity;
  const std::string path = module.name.empty() ? module.file().path : module.name;
  for (size_t at = 0; at < settings_.rules.size(); ++at) {
    const Rule& rule = settings_.rules[at];
    if (!matches(rule.pattern.c_str(), path)) continue;
    matched_[at] = true;
    if (!identity.mode) identity.mode = rule.mode;
    if (!rule.mode) identity.resident = true;
  }
  return identity;
}

std::vector<std::string> Callers::unmatched_patterns() const {
  std::vector<std::string> patterns;
  for (size_t at = 0; at < matched_.size(); ++at) {
    if (!matched_[at]) patterns.push_back(settings_.rules[at].pattern);
  }
  return patterns;
}

unsigned Callers::retries_of(Caller caller) const noexcept {
  if (settings_.refuse_first == RefuseFirst::off) return 0;
  if (caller == Caller::cupy) return 2;  // It collects Python's garbage before the second.
  return caller == Caller::pytorch && pytorch_has_a_cache_ ? 1 : 0;
}

Terms Callers::terms_for(int device, size_t bytes) {
  const auto [caller, mode, resident] = identify();
  unsigned retries = retries_of(caller);
  Terms terms{.mode = windows.mode().value_or(mode.value_or(settings_.mode)),
              .unpooled = retries > 0,
              .resident = resident,
              .may_be_exported = has_exported_};
  if (settings_.refuse_first == RefuseFirst::on) retries = std::max(retries, 1U);
  if (retries > 0) {
    const unsigned times = first_refusals_.times_refused(device, bytes);
    terms.refusal = times == 0 ? Refusal::if_due : times < retries ? Refusal::again : Refusal::done;
  }
  return terms;
}

void Callers::note_free_memory_query() {
  if (first_refusals_.is_this_thread_expected_to_retry() && identify().caller == Caller::pytorch) {
    first_refusals_.note_that_this_thread_gave_up();
  }
}

}  // namespace spillway
