#include "interpose/settings/settings.h"

#include <algorithm>
#include <map>

#include "pools/core/sizing.h"
#include "report/base/text.h"
#include "report/output/report_path.h"
#include "report/stacks/stack_walker.h"

namespace spillway {
namespace {

/// Sets `field` to the enumerator that `value` names, ignoring case, and returns whether it names
/// one. `names` must be in the order of the enumeration's values.
template <class Enum>
bool choose(Enum& field, std::string_view value, std::initializer_list<std::string_view> names) {
  const auto found = std::ranges::find(names, lower_case(value));
  if (found != names.end()) field = static_cast<Enum>(found - names.begin());
  return found != names.end();
}

/// Parses an optional setting. If `value` is `word`, such as "off" or "auto", `field` becomes
/// empty. Otherwise `field` is `parse(value)`. Returns whether the value was valid.
template <class T, class Parse>
bool word_or(std::optional<T>& field, std::string_view value, std::string_view word, Parse parse) {
  const bool is_word = lower_case(value) == word;
  field = is_word ? std::nullopt : parse(value);
  return is_word || field.has_value();
}

bool set_size(Size& field, std::string_view value) {
  const auto size = parse_size(value);
  if (size) field = *size;
  return size.has_value();
}

bool set_depth(std::optional<unsigned>& field, std::string_view value) {
  if (lower_case(value) == "auto") {
    field.reset();
    return true;
  }
  const auto depth = lower_case(value) == "off" ? 0 : whole_number(value);
  if (!depth || *depth > CallStack::greatest_depth) return false;
  field = static_cast<unsigned>(*depth);
  return true;
}

/// Returns a path such as "report-%p.json" unexpanded, or nothing if its placeholders are invalid.
std::optional<std::string> parse_pattern(std::string_view value) {
  if (!expand_pattern(value, {})) return {};
  return std::string(value);
}

bool set_mode(Mode& field, std::string_view value) {
  return choose(field, value, {"auto", "persistent", "dedicated"});
}

/// Parses SPILLWAY_RULES, a comma-separated list of MODE:PATTERN. Returns whether it is valid.
bool set_rules(std::vector<Rule>& field, std::string_view value) {
  field.clear();
  if (lower_case(value) == "none") return true;
  for (const std::string_view part : split(value, ',')) {
    if (trimmed(part).empty()) continue;
    const size_t colon = part.find(':');
    if (colon == std::string_view::npos) return false;
    const std::string_view word = trimmed(part.substr(0, colon));
    Rule& rule = field.emplace_back(Rule{.pattern = std::string(trimmed(part.substr(colon + 1)))});
    // A second colon means that the comma between two rules was forgotten.
    if (rule.pattern.empty() || rule.pattern.find(':') != std::string::npos) return false;
    if (lower_case(word) != "resident" && !set_mode(rule.mode.emplace(), word)) return false;
  }
  return !field.empty();
}

constexpr Setting table[] = {
    {"SPILLWAY_POOL", "adaptive", "adaptive, exclusive, async, mapped or off",
     "Chooses how allocations are pooled. `adaptive` picks a pool by the allocation's size. "
     "`exclusive` gives every allocation its own page (one allocation from the driver), which is "
     "cached for reuse. `async` uses one of the driver's stream-ordered memory pools. `mapped` "
     "uses CUDA's virtual memory management, so that the gaps between blocks can be returned to "
     "the driver. `off` turns pooling off, but Spillway still spills and writes reports.",
     [](std::string_view value, Settings& settings) {
       return choose(settings.pool, value, {"adaptive", "exclusive", "off", "async", "mapped"});
     }},
    {"SPILLWAY_FREE", "sync", "sync or deferred",
     "Chooses whether freeing memory waits for the device. `sync` waits, as cudaFree does. "
     "`deferred` returns at once, and the block isn't reused until the work that was queued before "
     "the free has finished.",
     [](std::string_view value, Settings& settings) {
       return choose(settings.free, value, {"sync", "deferred"});
     }},
    {"SPILLWAY_MODE", "auto", "auto, persistent or dedicated",
     "Sets the mode of allocations that no mode scope (spillway_push_mode) or rule "
     "(SPILLWAY_RULES) covers. `auto` pools them as usual. `persistent` gives each allocation a "
     "cached page of exactly its size. `dedicated` gives each its own driver allocation, which is "
     "returned to the driver when it is freed.",
     [](std::string_view value, Settings& settings) { return set_mode(settings.mode, value); }},
    {"SPILLWAY_RULES", "none",
     "none, or a list such as persistent:libcudnn*,resident:libmine* in which each mode is auto, "
     "persistent, dedicated or resident",
     "Sets an allocation's mode according to the library that makes it, for binaries that you "
     "can't change. Each rule has the form MODE:PATTERN. Allocations in `resident` mode never "
     "spill.",
     [](std::string_view value, Settings& settings) { return set_rules(settings.rules, value); }},
    {"SPILLWAY_INITIAL_POOL_SIZE", "0", "a size such as 4G or 50%",
     "Reserves this much memory at the first allocation on each device. Spillway keeps it until "
     "the device runs short of memory.",
     [](std::string_view value, Settings& settings) {
       return set_size(settings.initial_pool_size, value);
     }},
    {"SPILLWAY_RELEASE_THRESHOLD", "auto", "auto, or a size such as 0, 2G or 100%",
     "Sets how much unused memory Spillway keeps cached on each device. `auto` keeps about as much "
     "as the program has needed at one time, and returns a page to the driver once it has been "
     "idle for about eight seconds.",
     [](std::string_view value, Settings& settings) {
       return word_or(settings.release_threshold, value, "auto", parse_size);
     }},
    {"SPILLWAY_EXPORT_HANDLE", "none", "none, posix_fd or fabric",
     "Chooses the type of handle with which the memory pool of SPILLWAY_POOL=async can be exported "
     "to other processes.",
     [](std::string_view value, Settings& settings) {
       return choose(settings.export_handle, value, {"none", "posix_fd", "fabric"});
     }},
    {"SPILLWAY_DEVICE_LIMIT", "none", "none, or a size such as 8G or 50%",
     "Limits the device memory that this process's allocations may hold on each device. "
     "Allocations beyond the limit spill to host memory. `spillway limit` changes the limit while "
     "the process runs.",
     [](std::string_view value, Settings& settings) {
       return word_or(settings.device_limit, value, "none", parse_size);
     }},
    {"SPILLWAY_SHARE", "off", "off or on",
     "Shares each device with your other processes that also have this setting on. An idle process "
     "moves its memory to the host when a busy process needs the room, and busy processes divide "
     "the device fairly. `on` implies SPILLWAY_PLACEMENT=use.",
     [](std::string_view value, Settings& settings) {
       return choose(settings.shares, value, {"off", "on"});
     }},
    {"SPILLWAY_OVERSUBSCRIBE", "off", "off, or a size such as 150% or 40G",
     "Reports this size to the program as each device's total memory, for programs that size "
     "themselves to fit the device. The reported free memory grows by the same amount, up to the "
     "spill limit. A percentage is relative to the device limit, if one is set.",
     [](std::string_view value, Settings& settings) {
       return word_or(settings.oversubscribe, value, "off", parse_oversize);
     }},
    {"SPILLWAY_SPILL", "auto", "auto, sam, managed, pinned or off",
     "Chooses the kind of memory that an allocation spills to when the device is full. `auto` "
     "tries `managed`, `sam` (system-allocated memory) and `pinned` in that order, and uses the "
     "first that works. It tries `sam` first if the GPU shares the CPU's page tables. With `off`, "
     "an allocation that doesn't fit fails.",
     [](std::string_view value, Settings& settings) {
       return choose(settings.spill, value, {"auto", "sam", "managed", "pinned", "off"});
     }},
    {"SPILLWAY_PLACEMENT", "auto", "auto, order or use",
     "Chooses which memory goes to the host when the device is full. `auto` changes nothing until "
     "the first spill. From then on, new allocations can move between the device and the host, the "
     "least used memory goes to the host, and Spillway tells PyTorch when to empty its cache. "
     "`use` makes memory movable from the start. Movable memory can't be exported to other "
     "processes. `order` leaves the allocations that came last on the host.",
     [](std::string_view value, Settings& settings) {
       return choose(settings.placement, value, {"auto", "order", "use"});
     }},
    {"SPILLWAY_HEADROOM", "auto", "auto, or a size such as 512M or 2%",
     "Leaves this much device memory free for modules, kernels' local memory and library handles. "
     "`auto` leaves 512 MiB or 1% of the device, whichever is less. While anything is spilled it "
     "leaves 1 GiB or 5%, whichever is less, and if the device can't spill it leaves nothing. "
     "Until the first spill, `auto` still lets allocations use the headroom.",
     [](std::string_view value, Settings& settings) {
       return word_or(settings.headroom, value, "auto", parse_size);
     }},
    {"SPILLWAY_SPILL_LIMIT", "50%", "a size such as 64G or 25%",
     "Limits how much this process may spill to host memory. A percentage is relative to the CPUs' "
     "memory, or to the cgroup's limit if that is lower, and is divided among the job's ranks on "
     "the node.",
     [](std::string_view value, Settings& settings) {
       return set_size(settings.spill_limit, value);
     }},
    {"SPILLWAY_REFUSE_FIRST", "auto", "auto, on or off",
     "Chooses whether an allocation that doesn't fit first fails with an out-of-memory error, so "
     "that the caller empties its own cache and retries before anything spills. `auto` does this "
     "for PyTorch, CuPy and Numba. `on` does it for every caller.",
     [](std::string_view value, Settings& settings) {
       return choose(settings.refuse_first, value, {"auto", "on", "off"});
     }},
    {"SPILLWAY_FRAMEWORK_ALLOCATOR", "auto", "auto or keep",
     "Chooses whether JAX and TensorFlow are switched to allocators that take memory on demand, so "
     "that they can spill. `auto` switches them unless you have set one of the framework's own "
     "memory variables. `keep` leaves them as they are. If you use LD_PRELOAD without `spillway "
     "run`, they are switched only if you set this variable to `auto` yourself.",
     [](std::string_view value, Settings& settings) {
       return choose(settings.selects_framework_allocator, value, {"keep", "auto"});
     }},
    {"SPILLWAY_FILL", "off", "off, zero or poison",
     "Fills each new allocation, for programs that read memory that they never wrote. `zero` "
     "clears every bit. `poison` sets every bit, which reads as NaN or -1.",
     [](std::string_view value, Settings& settings) {
       return choose(settings.fill, value, {"off", "zero", "poison"});
     }},
    {"SPILLWAY_REPORT", default_report_pattern,
     "off, or a path that may contain %h, %p, %r, %j and %%",
     "Sets the path of the reports. In the path, %h stands for the host name, %p for the process "
     "id, %r for the MPI, Slurm or torchrun rank, and %j for the job id. Missing folders are "
     "created.",
     [](std::string_view value, Settings& settings) {
       return word_or(settings.report, value, "off", parse_pattern);
     }},
    {"SPILLWAY_SIGNAL", "USR2", "off, or a catchable signal such as USR1, RTMIN+3 or 12",
     "Chooses the signal that makes the process write a report.",
     [](std::string_view value, Settings& settings) {
       return word_or(settings.signal, value, "off", parse_signal);
     }},
    {"SPILLWAY_INTERVAL", "off", "off, or a duration of at least 10ms, such as 30s, 5m or 1.5h",
     "Writes a report at this interval. The latest five periodic reports are kept.",
     [](std::string_view value, Settings& settings) {
       return word_or(settings.interval, value, "off", parse_duration);
     }},
    {"SPILLWAY_STACKS", "auto", "auto, or a depth from 0 to 128, such as 32",
     "Sets how many native (C and C++) frames of each allocation's call stack are recorded, so "
     "that reports can name call sites. Any depth above 0 also records Python frames and NVTX "
     "ranges. `auto` records nothing until a device first runs short of memory, and from then on "
     "records 32 native frames and the Python frames. 0 also stops the automatic search for the "
     "Python variables that keep tensors alive.",
     [](std::string_view value, Settings& settings) { return set_depth(settings.stacks, value); }},
    {"SPILLWAY_TRACE", "off", "off, or a path that may contain %h, %p, %r, %j and %%",
     "Records every allocation and free in this file, for `spillway replay`. The file has the CSV "
     "format of RMM's logging adaptor.",
     [](std::string_view value, Settings& settings) {
       return word_or(settings.trace, value, "off", parse_pattern);
     }},
    {"SPILLWAY_LOG", "warn", "off, warn, info or debug",
     "Sets how much Spillway prints on stderr. `warn` prints only warnings. `info` adds the "
     "devices and the paths of reports. `debug` also adds every allocation that the cache can't "
     "serve.",
     [](std::string_view value, Settings& settings) {
       return choose(settings.log, value, {"off", "warn", "info", "debug"});
     }},
};

/// Returns the SPILLWAY_ variables of `environment` by name. An empty value counts as unset. If a
/// name appears twice, the first value wins.
std::map<std::string_view, std::string_view> our_variables(const char* const* environment) {
  std::map<std::string_view, std::string_view> variables;
  for (; environment != nullptr && *environment != nullptr; ++environment) {
    const std::string_view entry = *environment;
    const size_t equals = entry.find('=');
    if (!entry.starts_with("SPILLWAY_") || equals == std::string_view::npos) continue;
    const std::string_view value = trimmed(entry.substr(equals + 1));
    if (!value.empty()) variables.emplace(entry.substr(0, equals), value);
  }
  return variables;
}

/// compute-sanitizer sets NV_SANITIZER_INJECTION_* variables, which tell the library that it
/// injects into the program how to connect to it.
bool is_under_compute_sanitizer(const char* const* environment) {
  for (; environment != nullptr && *environment != nullptr; ++environment) {
    if (std::string_view(*environment).starts_with("NV_SANITIZER_INJECTION_")) return true;
  }
  return false;
}

std::string known_variables() {
  std::string names;
  for (const Setting& setting : table) names.append(names.empty() ? "" : ", ") += setting.variable;
  return names;
}

}  // namespace

std::span<const Setting> settings_table() { return table; }

AllocatorOptions Settings::options_for(size_t device_bytes) const {
  AllocatorOptions options{.device_bytes = device_bytes, .pooling = pool, .freeing = free};
  options.shares = shares;
  if (device_limit) options.limit = device_limit->of(device_bytes);
  if (headroom) options.headroom = headroom->of(device_bytes);
  if (release_threshold) options.release_threshold = release_threshold->of(device_bytes);
  if (can_have_initial_size()) {
    options.initial_size = std::min(initial_pool_size.of(device_bytes), sizing::largest_request);
  }
  return options;
}

Settings Settings::read(const char* const* environment) {
  Settings settings;
  auto variables = our_variables(environment);
  // compute-sanitizer can't see an overrun from one pooled block into the next, so pooling is off
  // under it unless the user has set SPILLWAY_POOL.
  settings.pool_yields_to_sanitizer =
      is_under_compute_sanitizer(environment) && variables.emplace("SPILLWAY_POOL", "off").second;
  const bool names_framework_allocator = variables.contains("SPILLWAY_FRAMEWORK_ALLOCATOR");
  for (const Setting& setting : table) {
    const auto given = variables.extract(setting.variable);
    std::string value(given ? given.mapped() : setting.fallback);
    if (!setting.apply(value, settings)) {
      settings.problems.push_back({std::string(setting.variable) + "='" + value +
                                       "' is not valid; it accepts " + std::string(setting.accepts),
                                   "The default applies: " + std::string(setting.fallback)});
      value = setting.fallback;
      setting.apply(value, settings);
    }
    settings.in_force.emplace_back(setting.variable, value);
  }
  settings.selects_framework_allocator &= names_framework_allocator;
  if (settings.shares && std::exchange(settings.placement, Placement::use) == Placement::order) {
    settings.problems.push_back(
        {"SPILLWAY_SHARE=on needs memory that can move, which SPILLWAY_PLACEMENT=order rules out",
         "SPILLWAY_PLACEMENT=use applies instead"});
  }
  // The loop above removed every known variable, so those that remain are unknown.
  for (const auto& [unknown, value] : variables) {
    settings.problems.push_back(
        {std::string(unknown) + " is not a setting; the settings are " + known_variables(),
         "It is ignored"});
  }
  return settings;
}

}  // namespace spillway
