#include "interpose/callers/callers.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

#include "interpose/callers/mode_scopes.h"
#include "report/base/text.h"

namespace spillway {
namespace {

struct KnownLibrary {
  /// Identifies the library by its path: see `has_mark`.
  const char* mark;
  Caller caller;

  /// The framework's name for reports, if it serves the program from a cache of its own.
  const char* framework = nullptr;
  std::optional<arenas::Owner> arena;
};

constexpr std::array<KnownLibrary, 11> known_libraries{
    {{"libc10_cuda", Caller::pytorch, "PyTorch"},
     {"/cupy/cuda/memory.", Caller::cupy, "CuPy"},
     {"/cupy/_core/dlpack.", Caller::cupy_dlpack},
     {"libtensorflow_framework", Caller::other, "TensorFlow", arenas::Owner::tensorflow},
     {"xla_cuda_plugin", Caller::other, "JAX", arenas::Owner::jax},
     {"libonnxruntime_providers_cuda", Caller::onnx_runtime},
     {"librmm", Caller::other, "RMM"},
     {"libnccl", Caller::nccl},
     {"libuct_cuda", Caller::communication},
     {"libnvshmem", Caller::communication},
     {"libmpi", Caller::communication}}};

/// "Relays" are libraries that call the driver on behalf of other libraries, so they are never the
/// real caller: the CUDA runtime, CuPy's copy of it, UCX's memory hooks and a forwarding driver.
constexpr std::array relay_marks{"libcudart", "/cupy_backends/", "libucm", "libcuda.so"};

/// A Python function that identifies a caller which the machine-code frames don't reveal.
struct KnownFunction {
  std::string_view name;
  std::string_view end_of_path;
  Caller caller;
};

constexpr std::array<KnownFunction, 2> known_functions{
    {{"_attempt_allocation", "/numba/cuda/cudadrv/driver.py", Caller::numba},
     {"make_c_api_client", "/xla_client.py", Caller::jax_at_start}}};

/// Numba's extension modules. Numba calls the driver from Python, so these don't appear on a
/// request's stack. They only show that Numba is imported, and that Python's frames need checking.
constexpr std::array numba_marks{"/numba/_helperlib.", "/numba/cuda/cext/"};

/// Returns whether `path` matches `mark`. A mark that starts with a slash may appear anywhere in
/// the path, and any other must be a prefix of the file name. This avoids `fnmatch`, which takes
/// kilobytes of stack for each `*`, while a thread may have only 16 KiB.
bool has_mark(std::string_view path, std::string_view mark) {
  return mark.starts_with('/') ? path.find(mark) != std::string_view::npos
                               : file_name(path).starts_with(mark);
}

/// Matches a glob of SPILLWAY_RULES against the file name, or against the whole path if the glob
/// contains a slash.
bool matches(const char* pattern, const std::string& path) {
  const size_t start = std::strchr(pattern, '/') != nullptr ? 0 : path.rfind('/') + 1;
  return fnmatch(pattern, path.c_str() + start, 0) == 0;
}

KnownLibrary library_at(const std::string& path) {
  for (const KnownLibrary& known : known_libraries) {
    if (has_mark(path, known.mark)) return known;
  }
  return {"", Caller::other};
}

bool is_switched_on(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::strcmp(value, "0") != 0;
}

}  // namespace

/// Two settings need the caller of every request, besides those for modes and rules. Under
/// SPILLWAY_POOL=mapped, a communication library must never get a block from that pool, which can't
/// be exported, even on its first request. Under SPILLWAY_REFUSE_FIRST=on, a retry has to be
/// noticed even if Spillway's cache could serve it.
Callers::Callers(const Settings& settings, StackWalker& walker)
    : settings_(settings),
      walker_(walker),
      matched_(settings.rules.size()),
      pytorch_has_a_cache_(!is_switched_on("PYTORCH_NO_CUDA_MEMORY_CACHING")),
      settings_need_the_caller_(settings.mode != Mode::automatic || !settings.rules.empty() ||
                                settings.pool == Pooling::mapped ||
                                settings.refuse_first == RefuseFirst::on),
      needs_caller_(settings_need_the_caller_) {}

bool Callers::must_identify_caller(size_t bytes) {
  if (settings_need_the_caller_ || first_refusals_.is_this_thread_expected_to_retry()) return true;
  if (!any_has_a_cache_) return false;
  refresh_modules();
  const LockGuard locked(walker_.lock);
  const auto is_calling = [](CodeRange code) { return code.holds(hook_caller); };
  return std::ranges::any_of(loaded_.known, is_calling, &Known::code) ||
         (loaded_.cache_unit > 0 && bytes % loaded_.cache_unit == 0 &&
          std::ranges::any_of(loaded_.relays, is_calling));
}

Callers::Identity Callers::identify(CallStack& stack) {
  refresh_modules();
  if (!can_identify_any_) return {};
  CodeRange last;
  {
    const LockGuard locked(walker_.lock);
    if (loaded_.known.empty()) return {caller_in_python()};
    // If only rules matter, the walk can stop at the main program's first frame (see below).
    if (!loaded_.any_is_built_in) last = loaded_.program;
  }
  std::span frames = walker_.walk(stack, last);
  frames = frames.first(std::min(frames.size(), CallStack::frames_to_identify));

  const LockGuard locked(walker_.lock);
  Identity found;
  // Frames are visited from the innermost outwards. Rules stop applying at the main program's first
  // frame: a request that the program makes inside a library's callback is the program's own.
  bool rules_apply = true;
  for (const Address frame : frames) {
    for (const auto& [code, identity] : loaded_.known) {
      if (!code.holds(frame)) continue;
      if (found.caller == Caller::other) found.caller = identity.caller;
      if (rules_apply && !found.mode) found.mode = identity.mode;
      if (rules_apply && identity.resident) found.resident = true;
    }
    if (loaded_.program.holds(frame)) rules_apply = false;
  }
  if (retries_of(found.caller) > 0) detect_wrapper(loaded_, found, frames);
  if (found.caller == Caller::other) found.caller = caller_in_python();
  // The buffers of communication libraries must be exportable, so they can't spill.
  found.resident |= found.caller == Caller::communication || found.caller == Caller::nccl;
  return found;
}

void Callers::detect_wrapper(const Loaded& loaded, Identity& found,
                             std::span<const Address> frames) {
  const auto callers_first = std::ranges::find_if(frames, [&](Address frame) {
    return std::ranges::any_of(loaded.known, [&](const Known& known) {
      return known.identity.caller == found.caller && known.code.holds(frame);
    });
  });
  for (const Address frame : std::span(frames.begin(), callers_first)) {
    const auto holds_it = [frame](CodeRange code) { return code.holds(frame); };
    if (holds_it(loaded.own) || std::ranges::any_of(loaded.relays, holds_it)) continue;
    // A frame of libtorch_cuda here belongs to `CUDAPluggableAllocator`, through which PyTorch's
    // cache calls a pluggable allocator.
    if (holds_it(loaded.torch_cuda)) found.caller = Caller::pytorch_plugin;
    // Hash only the caller's three innermost frames. The walk has a fixed depth, so the number of
    // outer frames varies with the wrapper's depth. The low bit is set because 0 means no wrapper.
    const std::span site(callers_first, std::min<size_t>(frames.end() - callers_first, 3));
    found.site_above_wrapper =
        1 | std::hash<std::string_view>()(
                {reinterpret_cast<const char*>(site.data()), site.size_bytes()});
  }
}

Caller Callers::caller_in_python() {
  if (python_ == nullptr) return Caller::other;
  std::array<PythonCall, 4> innermost;
  for (const PythonCall& call : python_->walk(innermost)) {
    const PythonCode code = python_->code_of(call);
    for (const auto& [name, file, caller] : known_functions) {
      if (code.name.bytes.ends_with(name) && code.file.utf8().ends_with(file)) return caller;
    }
  }
  return Caller::other;
}

void Callers::refresh_modules() {
  with_modules_locked([this](ModuleChanges changes) {
    if (changes.total() == modules_seen_) return;
    walker_.refresh();
    const LockGuard locked(walker_.lock);
    if (changes.unloads != loaded_.unloads) loaded_ = {.unloads = changes.unloads};
    for (const std::span all = walker_.modules.all(); loaded_.modules_read < all.size();) {
      add_module(all[loaded_.modules_read]);
      ++loaded_.modules_read;
    }
    const bool needs_python = loaded_.has_numba || !loaded_.arena_owners.empty();
    python_ = needs_python ? walker_.find_python() : nullptr;
    any_has_an_arena_ = !loaded_.arena_owners.empty();
    can_identify_any_ = !loaded_.known.empty() || python_ != nullptr;
    any_has_a_cache_ = loaded_.cache_unit > 0;
    needs_caller_ = any_has_a_cache_ || loaded_.has_numba || settings_need_the_caller_;
    modules_seen_ = changes.total();
  });
}

void Callers::add_module(const Module& module) {
  for (const CodeRange& code : code_of_nccl(module)) {
    loaded_.known.push_back({code, {Caller::nccl}});
    loaded_.any_is_built_in = true;
  }
  const Identity identity = identity_of(module);
  const Caller caller = identity.caller;
  const auto is_named = [&](const char* mark) { return has_mark(module.name, mark); };
  if (module.name.empty()) loaded_.program = module.code();
  if (module.holds(reinterpret_cast<Address>(&matches))) loaded_.own = module.code();
  if (is_named("libtorch_cuda.so")) loaded_.torch_cuda = module.code();
  if (caller != Caller::other || identity.mode || identity.resident) {
    loaded_.known.push_back({module.code(), identity});
  }
  if (std::ranges::any_of(relay_marks, is_named)) loaded_.relays.push_back(module.code());
  if (const auto owner = library_at(module.name).arena) {
    loaded_.arena_owners.emplace_back(module.code(), *owner);
  }
  loaded_.has_numba |= std::ranges::any_of(numba_marks, is_named);
  loaded_.any_is_built_in |= caller != Caller::other;
  // PyTorch's cache requests only multiples of 1 MiB, whereas CuPy's may request any size.
  if (retries_of(caller) > 0) {
    loaded_.cache_unit = caller == Caller::pytorch && loaded_.cache_unit != 1 ? MiB : 1;
  }
}

std::map<std::string, std::string> Callers::frameworks() {
  const LockGuard locked(walker_.lock);
  std::map<std::string, std::string> names;
  for (const Module& module : walker_.modules.all()) {
    if (const char* name = library_at(module.name).framework) names[module.file().path] = name;
  }
  return names;
}

bool Callers::is_of_pytorchs_cache(Stack stack) const noexcept {
  bool is_pytorchs = false;
  for (const Frame* frame : stack) {
    if (frame->kind != Frame::Kind::compiled || frame->module == nullptr) continue;
    // Under PyTorch's cudaMallocAsync backend, each request is one tensor.
    if (frame->symbol.find("MallocAsync") != std::string::npos) return false;
    is_pytorchs |= library_at(frame->module->path).caller == Caller::pytorch;
  }
  return is_pytorchs && pytorch_has_a_cache_;
}

Callers::Identity Callers::identity_of(const Module& module) {
  // Spillway's own frames are on every stack, so no rule may match its module.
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
  // CuPy frees its cached blocks before its first retry, and runs Python's garbage collector before
  // its second. Numba carries out its deferred frees before its only retry.
  if (caller == Caller::cupy) return 2;
  if (caller == Caller::numba) return 1;
  // `pytorch_plugin` gets 0: a pluggable allocator serves a `torch.cuda.MemPool`, where PyTorch
  // treats the first out-of-memory error as final.
  return caller == Caller::pytorch && pytorch_has_a_cache_ ? 1 : 0;
}

AllocOptions Callers::options_for(CallStack& stack, int device, size_t bytes, Call call) {
  const auto [caller, mode, resident, site_above_wrapper] = identify(stack);
  if (call == Call::plain && any_has_an_arena_) note_possible_arena();
  unsigned retries = retries_of(caller);
  // At start-up, JAX warms up its pool by allocating most of the device and freeing it at once. It
  // carries on if that fails, so spilling the request would be pointless.
  const bool is_a_warm_up = caller == Caller::jax_at_start && call == Call::async;
  // PyTorch runs the backward pass in its own threads, so a resident mode scope in any thread
  // applies to all of PyTorch's requests.
  const bool is_pytorch = caller == Caller::pytorch || caller == Caller::pytorch_plugin;
  const bool expects_refusal = is_a_warm_up || mode_scopes.is_resident() ||
                               ModeScopes::are_all_resident() ||
                               (is_pytorch && ModeScopes::any_resident());
  // A framework's cache gets unpooled memory, so that what it frees returns to the driver at once.
  // Numba retries but has no cache: it allocates each array separately, and benefits from pooling.
  const bool has_a_cache =
      (retries > 0 && caller != Caller::numba) || caller == Caller::pytorch_plugin;
  AllocOptions options{.mode = mode_scopes.mode().value_or(mode.value_or(settings_.mode)),
                       .unpooled = has_a_cache,
                       .resident = resident || expects_refusal,
                       .expects_refusal = expects_refusal,
                       .may_settle_for_less = caller == Caller::onnx_runtime,
                       .call = call};
  if (settings_.refuse_first == RefuseFirst::on) retries = std::max(retries, 1U);
  // Never refuse first for CUDA arrays, which can't spill, or for PyTorch's cudaMallocAsync
  // backend, which never retries. That backend's cache is the driver's pool, which Spillway trims
  // itself.
  if (call == Call::array || (call == Call::async && caller == Caller::pytorch)) retries = 0;
  if (call == Call::physical && FirstRefusals::is_in_retried_run()) {
    options.refusal = Refusal::done;
  } else if (retries > 0) {
    const unsigned times = first_refusals_.times_refused(device, bytes, site_above_wrapper);
    options.refusal = times == 0        ? Refusal::if_due
                      : times < retries ? Refusal::again
                                        : Refusal::done;
  }
  return options;
}

void Callers::note_possible_arena() {
  refresh_modules();
  const LockGuard locked(walker_.lock);
  for (const auto& [code, owner] : loaded_.arena_owners) {
    if (code.holds(hook_caller)) arenas::note_request(owner);
  }
}

void Callers::note_free_memory_query() {
  // A framework sizes its arena with this query. If the arena is too small for the first array, it
  // is never allocated, so the query is the only sign of it.
  note_possible_arena();
  if (first_refusals_.is_this_thread_expected_to_retry() && identify() == Caller::pytorch) {
    first_refusals_.note_that_this_thread_gave_up();
  }
}

}  // namespace spillway
