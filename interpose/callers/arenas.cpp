#include "interpose/callers/arenas.h"

#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>

#include "interpose/callers/running_python.h"
#include "report/base/text.h"
#include "report/stacks/elf_image.h"

namespace spillway::arenas {
namespace {

using Release = std::array<std::uint64_t, 3>;

struct Framework {
  const char* name;

  /// The environment variable that selects the framework's allocator.
  const char* variable;

  /// The value of `variable` that selects the on-demand allocator.
  const char* on_demand;

  /// A value of `variable` that turns caching off, so that there is no arena either.
  const char* uncached;

  /// If the user has set any of these, or `variable`, they have chosen how the framework takes
  /// memory, and Spillway leaves that choice alone.
  std::array<const char*, 5> other_variables;

  /// The first release whose on-demand allocator is safe to select. Both frameworks use XLA's,
  /// which until the middle of 2024 failed with several devices or with virtual devices
  /// (openxla/xla#13106, #14891). TensorFlow's also failed on a second session until 2022
  /// (tensorflow#56134), and didn't work at all in 2.5 (tensorflow#48869).
  Release first_that_works;

  std::atomic<bool> release_works{false};

  /// Whether Spillway has set `variable`.
  std::atomic<bool> is_selected{false};

  /// The process in which the framework has sized or allocated an arena, or 0.
  std::atomic<pid_t> process_with_arena{0};
};

constinit Framework jax{
    "JAX",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "cuda_async",
    "platform",
    {"XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION",
     "XLA_PYTHON_CLIENT_COLLECTIVE_MEM_SIZE_MB", "TF_FORCE_UNIFIED_MEMORY"},
    {0, 4, 32}};

constinit Framework tensorflow{
    "TensorFlow",
    "TF_GPU_ALLOCATOR",
    "cuda_malloc_async",
    "cuda_malloc",
    {"TF_FORCE_GPU_ALLOW_GROWTH", "TF_FORCE_UNIFIED_MEMORY", "TF_DEVICE_MIN_SYS_MEMORY_IN_MB",
     "TF_CUDA_MALLOC_ASYNC_SUPPORTED_PREALLOC"},
    {2, 18, 0}};

/// The on-demand allocators abort the process on a device that has no stream-ordered pools.
constinit std::atomic<bool> a_device_lacks_pools{false};

constinit std::atomic<bool> has_jax_extension{false};

Framework& framework_of(Owner owner) { return owner == Owner::jax ? jax : tensorflow; }

bool is_set(const char* variable) {
  return variable != nullptr && std::getenv(variable) != nullptr;
}

/// Records whether the framework's release is recent enough. `version` looks like "2.18.0" or
/// "0.4.35.dev20241010". Text that isn't a version counts as too old.
void note_version(Framework& framework, std::string_view version) {
  Release release{};
  const std::vector<std::string_view> parts = split(version, '.');
  for (size_t at = 0; at < std::min(parts.size(), release.size()); ++at) {
    release[at] = leading_number(parts[at]).value_or(0);
  }
  framework.release_works = release >= framework.first_that_works;
}

bool can_be_on_demand(const Framework& framework) {
  return framework.release_works && !a_device_lacks_pools;
}

/// Returns whether Spillway should select the on-demand allocator. It doesn't under
/// SPILLWAY_OVERSUBSCRIBE, because that setting is how a user keeps the arena and enlarges it.
bool should_select(const Framework& framework, const Settings& settings) {
  return settings.selects_framework_allocator && !settings.oversubscribe &&
         can_be_on_demand(framework) && !is_set(framework.variable) &&
         std::ranges::none_of(framework.other_variables, is_set);
}

void note_selection(Framework& framework) {
  framework.is_selected = true;
  log(LogLevel::info, "%s gets %s=%s, so that it can spill", framework.name, framework.variable,
      framework.on_demand);
}

bool is_on_demand(const Framework& framework) {
  const char* value = std::getenv(framework.variable);
  // Spillway sets JAX's variable only in Python's `os.environ`, where `getenv` doesn't see it.
  if (value == nullptr) return framework.is_selected;
  return strcasecmp(value, framework.on_demand) == 0 || strcasecmp(value, framework.uncached) == 0;
}

bool any_module(auto has_path) {
  bool is_found = false;
  for_each_module([&](const dl_phdr_info& module) {
    is_found = has_path(std::string_view(module.dlpi_name));
    return !is_found;
  });
  return is_found;
}

/// Recognises the Python extension of JAX's CUDA plugin. JAX imports it just before reading its
/// allocator variables, and loads the plugin itself (`is_jax_plugin`) just after.
bool is_jax_extension(std::string_view path) {
  return path.ends_with("/cuda_plugin_extension.so") &&
         (path.find("/jax_cuda") != std::string_view::npos ||
          path.find("/jaxlib/cuda/") != std::string_view::npos);
}

bool is_jax_plugin(std::string_view path) { return path.ends_with("/xla_cuda_plugin.so"); }

/// Returns the result of `TF_Version` from TensorFlow's C API, or an empty string if no loaded
/// TensorFlow library defines that function.
std::string_view tensorflow_version() {
  const char* (*version)() = nullptr;
  for_each_module([&](const dl_phdr_info& module) {
    if (!file_name(module.dlpi_name).starts_with("libtensorflow")) return true;
    const ElfImage image(module);
    if (const ElfImage::Symbol* symbol = image.definition_of("TF_Version")) {
      version = reinterpret_cast<decltype(version)>(image.address_of(*symbol));
    }
    return version == nullptr;
  });
  return version != nullptr ? version() : "";
}

bool every_device_has_pools(const Driver& started) {
  int count = 0;
  if (started.cuDeviceGetCount(&count) != CUDA_SUCCESS) return false;
  for (CUdevice device = 0; device < count; ++device) {
    int has_pools = 0;
    started.cuDeviceGetAttribute(&has_pools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, device);
    if (has_pools == 0) return false;
  }
  return true;
}

/// Unsets JAX's variable again, because a device has no stream-ordered pools. This is normally in
/// time, as JAX calls `cuInit` to check the CUDA version before it reads the variable. If that
/// check is switched off, JAX has already read the variable and loaded its plugin, so this can only
/// warn.
void undo_jax_selection() {
  if (!any_module(is_jax_plugin) && running_python::set_variable(jax.variable, nullptr)) {
    jax.is_selected = false;
    return;
  }
  WARN_ONCE(
      "JAX has been given %s=%s, but a device has no stream-ordered pools; "
      "SPILLWAY_FRAMEWORK_ALLOCATOR=keep leaves JAX its own allocator",
      jax.variable, jax.on_demand);
}

}  // namespace

void note_module(std::string_view path) noexcept {
  if (is_jax_extension(path)) has_jax_extension = true;
}

void on_library_start() noexcept {
  static constinit std::atomic<bool> has_seen_jax{false};
  if (!has_jax_extension || has_seen_jax.exchange(true)) return;
  try {
    note_version(jax, running_python::version_of("jaxlib"));
    const Settings settings = Settings::read(environ);
    set_log_level(settings.log);
    if (should_select(jax, settings) && running_python::set_variable(jax.variable, jax.on_demand)) {
      note_selection(jax);
    }
  } catch (const std::bad_alloc&) {
    // The variable stays unset, so JAX keeps its arena.
  }
}

void on_driver_start(const Driver& started, const Settings& settings) {
  note_version(tensorflow, tensorflow_version());
  if (!jax.release_works && !tensorflow.release_works) return;
  a_device_lacks_pools = !every_device_has_pools(started);
  if (a_device_lacks_pools && jax.is_selected) undo_jax_selection();
  // `setenv` is enough here, because TensorFlow calls `getenv` later, when it creates its devices.
  if (should_select(tensorflow, settings) &&
      setenv(tensorflow.variable, tensorflow.on_demand, 0) == 0) {
    note_selection(tensorflow);
  }
}

void note_request(Owner owner) noexcept {
  if (!is_on_demand(owner)) framework_of(owner).process_with_arena = getpid();
}

bool is_on_demand(Owner owner) noexcept { return is_on_demand(framework_of(owner)); }

void explain_failure() noexcept {
  for (Framework* framework : {&jax, &tensorflow}) {
    // A forked child inherits this field but has no arena, so the process ids are compared.
    pid_t process = framework->process_with_arena;
    if (process == 0 || process != getpid() ||
        !framework->process_with_arena.compare_exchange_strong(process, 0)) {
      continue;
    }
    const bool can_switch = can_be_on_demand(*framework);
    log(LogLevel::warn,
        "the program failed, and %s had limited itself to an arena on the device; if that ran out, "
        "set %s=%s so that it can spill",
        framework->name, can_switch ? framework->variable : "SPILLWAY_OVERSUBSCRIBE",
        can_switch ? framework->on_demand : "200% or more");
  }
}

}  // namespace spillway::arenas
