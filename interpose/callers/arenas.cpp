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
  const char* variable;
  const char* on_demand;  ///< The value of `variable` that Spillway selects.
  const char* uncached;   ///< Another value under which there is no arena.

  /// A user who has set one of these, or `variable`, has chosen how the framework takes memory.
  std::array<const char*, 5> other_variables;

  /// Both frameworks use XLA's allocator. Until the middle of 2024 it failed with several devices
  /// or virtual ones (openxla/xla#13106, #14891). TensorFlow's also failed at a second session
  /// until 2022 (tensorflow#56134), and altogether in 2.5 (tensorflow#48869).
  Release first_that_works;

  std::atomic<bool> release_works{false};
  std::atomic<bool> is_selected{false};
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

/// `version` is such as "2.18.0" or "0.4.35.dev20241010". Anything else counts as too old.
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

/// SPILLWAY_OVERSUBSCRIBE is the user's way to choose the arena's size.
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

/// JAX imports this just before it reads its variables, and just afterwards loads the plugin.
bool is_jax_extension(std::string_view path) {
  return path.ends_with("/cuda_plugin_extension.so") &&
         (path.find("/jax_cuda") != std::string_view::npos ||
          path.find("/jaxlib/cuda/") != std::string_view::npos);
}

bool is_jax_plugin(std::string_view path) { return path.ends_with("/xla_cuda_plugin.so"); }

/// From TensorFlow's C API. Empty unless one of its libraries is loaded and has that.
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

/// JAX starts the driver to check its version, before it reads its variables. Where that check is
/// switched off, it has read them by now.
void take_back_from_jax() {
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
    // JAX keeps its arena.
  }
}

void on_driver_start(const Driver& started, const Settings& settings) {
  note_version(tensorflow, tensorflow_version());
  if (!jax.release_works && !tensorflow.release_works) return;
  a_device_lacks_pools = !every_device_has_pools(started);
  if (a_device_lacks_pools && jax.is_selected) take_back_from_jax();
  // TensorFlow reads the process's environment, when it creates its devices.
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
    // A forked child has its parent's figures, but no arena.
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
