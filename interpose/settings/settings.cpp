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
     "How requests are pooled. adaptive picks a pool by size. exclusive gives every allocation a "
     "cached page of its own. async uses a stream-ordered pool of the driver's. mapped uses "
     "virtual memory, so that gaps between blocks can go back. off pools nothing, and still "
     "reports and spills.",
     [](std::string_view value, Settings& settings) {
       return choose(settings.pool, value, {"adaptive", "exclusive", "off", "async", "mapped"});
     }},
    {"SPILLWAY_FREE", "sync", "sync or deferred",
     "Whether a free waits for the device, as cudaFree does. deferred returns at once, and keeps "
     "the block from reuse until the work queued before it has ended.",
     [](std::string_view value, Settings& settings) {
       return choose(settings.free, value, {"sync", "deferred"});
     }},
    {"SPILLWAY_MODE", "auto", "auto, persistent or dedicated",
     "The mode of requests that no window or rule covers. persistent gives each a cached page of "
     "its exact size, and dedicated a driver allocation that goes back when it is freed.",
     [](std::string_view value, Settings& settings) { return set_mode(settings.mode, value); }},
    {"SPILLWAY_RULES", "none",
     "none, or a list such as persistent:libcudnn*,resident:libmine* in which each word is auto, "
     "persistent, dedicated or resident",
     "The mode by calling library, for binaries that can't be changed. resident never spills.",
     [](std::string_view value, Settings& settings) { return set_rules(settings.rules, value); }},
    {"SPILLWAY_INITIAL_POOL_SIZE", "0", "a size such as 4G or 50%",
     "Reserved at the first request on each device, and kept until the device is short.",
     [](std::string_view value, Settings& settings) {
       return set_size(settings.initial_pool_size, value);
     }},
    {"SPILLWAY_RELEASE_THRESHOLD", "auto", "auto, or a size such as 0, 2G or 100%",
     "How much is kept in idle pages on each device. auto keeps about as much as the program has "
     "needed at once, and returns a page that has been idle for about eight seconds.",
     [](std::string_view value, Settings& settings) {
       return word_or(settings.release_threshold, value, "auto", parse_size);
     }},
    {"SPILLWAY_EXPORT_HANDLE", "none", "none, posix_fd or fabric",
     "The kind of handle by which the pool of SPILLWAY_POOL=async can be shared with other "
     "processes.",
     [](std::string_view value, Settings& settings) {
       return choose(settings.export_handle, value, {"none", "posix_fd", "fabric"});
     }},
    {"SPILLWAY_DEVICE_LIMIT", "none", "none, or a size such as 8G or 50%",
     "The most device memory that this process's allocations may hold, on each device. Requests "
     "beyond it spill. spillway limit changes it while the process runs.",
     [](std::string_view value, Settings& settings) {
       return word_or(settings.device_limit, value, "none", parse_size);
     }},
    {"SPILLWAY_SHARE", "off", "off or on",
     "Whether the process yields device memory to your other processes that have this on. An idle "
     "process yields what a busy one lacks, and busy ones divide the device fairly. It implies "
     "SPILLWAY_PLACEMENT=use.",
     [](std::string_view value, Settings& settings) {
       return choose(settings.shares, value, {"off", "on"});
     }},
    {"SPILLWAY_OVERSUBSCRIBE", "off", "off, or a size such as 150% or 40G",
     "The size of each device as the program is told it, for one that sizes itself to the device. "
     "Free memory grows by as much, up to the spill limit. A percentage is of the device limit "
     "where there is one.",
     [](std::string_view value, Settings& settings) {
       return word_or(settings.oversubscribe, value, "off", parse_oversize);
     }},
    {"SPILLWAY_SPILL", "auto", "auto, sam, managed, pinned or off",
     "The kind of memory that serves requests when the device is short. auto takes the first that "
     "works of managed, sam and pinned, with sam first where the GPU shares the CPU's page tables. "
     "off refuses such requests.",
     [](std::string_view value, Settings& settings) {
       return choose(settings.spill, value, {"auto", "sam", "managed", "pinned", "off"});
     }},
    {"SPILLWAY_PLACEMENT", "auto", "auto, order or use",
     "What lies on the host. auto changes nothing until the first spill. From then on new memory "
     "is movable, what is used least goes to the host, and PyTorch is told when to empty its "
     "cache. use makes memory movable from the start. Movable memory can't be exported. order "
     "leaves the requests that came last on the host.",
     [](std::string_view value, Settings& settings) {
       return choose(settings.placement, value, {"auto", "order", "use"});
     }},
    {"SPILLWAY_HEADROOM", "auto", "auto, or a size such as 512M or 2%",
     "Device memory left free for modules, kernels' local memory and library handles. auto is the "
     "lesser of 512 MiB and 1%, or of 1 GiB and 5% while anything is spilled, and 0 where nothing "
     "can spill. Until something has spilled, auto holds no request back.",
     [](std::string_view value, Settings& settings) {
       return word_or(settings.headroom, value, "auto", parse_size);
     }},
    {"SPILLWAY_SPILL_LIMIT", "50%", "a size such as 64G or 25%",
     "The most that this process may place on the host. A percentage is of the CPUs' memory, or of "
     "the cgroup's limit where that is lower, divided by the job's ranks on the node.",
     [](std::string_view value, Settings& settings) {
       return set_size(settings.spill_limit, value);
     }},
    {"SPILLWAY_REFUSE_FIRST", "auto", "auto, on or off",
     "Whether a request is refused before it spills, so that its caller empties a cache of its own "
     "and asks again. auto does so for PyTorch, CuPy and Numba, and on for every caller.",
     [](std::string_view value, Settings& settings) {
       return choose(settings.refuse_first, value, {"auto", "on", "off"});
     }},
    {"SPILLWAY_FRAMEWORK_ALLOCATOR", "auto", "auto or keep",
     "Whether JAX and TensorFlow are given allocators that take memory on demand, so that they can "
     "spill. auto does so unless you have set one of the framework's memory variables. Under a "
     "bare LD_PRELOAD, it does so only if you set it.",
     [](std::string_view value, Settings& settings) {
       return choose(settings.selects_framework_allocator, value, {"keep", "auto"});
     }},
    {"SPILLWAY_FILL", "off", "off, zero or poison",
     "Fills each new block, for programs that read memory they never wrote. poison sets every bit, "
     "which reads as NaN or -1.",
     [](std::string_view value, Settings& settings) {
       return choose(settings.fill, value, {"off", "zero", "poison"});
     }},
    {"SPILLWAY_REPORT", default_report_pattern,
     "off, or a path that may hold %h, %p, %r, %j and %%",
     "Where reports go. %h is the host, %p the pid, %r the MPI, Slurm or torchrun rank and %j the "
     "job id. Folders are created.",
     [](std::string_view value, Settings& settings) {
       return word_or(settings.report, value, "off", parse_pattern);
     }},
    {"SPILLWAY_SIGNAL", "USR2", "off, or a catchable signal such as USR1, RTMIN+3 or 12",
     "The signal that writes a report.",
     [](std::string_view value, Settings& settings) {
       return word_or(settings.signal, value, "off", parse_signal);
     }},
    {"SPILLWAY_INTERVAL", "off", "off, or a duration of at least 10ms, such as 30s, 5m or 1.5h",
     "The time between periodic reports, of which the latest five are kept.",
     [](std::string_view value, Settings& settings) {
       return word_or(settings.interval, value, "off", parse_duration);
     }},
    {"SPILLWAY_STACKS", "auto", "auto, or a depth from 0 to 128, such as 32",
     "How many native frames of each request's stack are recorded, so that reports name call "
     "sites. Any depth above 0 also records Python's frames and NVTX's ranges. auto records "
     "nothing until a device first runs short, and from then on 32 native frames and Python's.",
     [](std::string_view value, Settings& settings) { return set_depth(settings.stacks, value); }},
    {"SPILLWAY_TRACE", "off", "off, or a path that may hold %h, %p, %r, %j and %%",
     "Where every request is recorded, as the CSV of RMM's logging adaptor, for spillway replay.",
     [](std::string_view value, Settings& settings) {
       return word_or(settings.trace, value, "off", parse_pattern);
     }},
    {"SPILLWAY_LOG", "warn", "off, warn, info or debug",
     "How much Spillway says on stderr. info adds devices and report paths, and debug every "
     "request that the cache can't serve.",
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
         "The placement is use"});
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
