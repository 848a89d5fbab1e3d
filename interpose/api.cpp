// The functions that spillway.h and the `spillway` command call.
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "interpose/hooks/hook.h"
#include "interpose/this_thread.h"
#include "pools/what_if.h"

namespace spillway {
namespace {

constexpr int process_scope = 0;
constexpr int thread_scope = 1;

/// Copies what `make_text` returns, as snprintf would.
template <class MakeText>
size_t print_to(char* buffer, size_t size, MakeText make_text) noexcept {
  std::string text;
  try {
    text = make_text();
  } catch (const std::exception& error) {
    log(LogLevel::warn, "can't make a report: %s", error.what());
  }
  if (buffer != nullptr && size > 0) buffer[text.copy(buffer, size - 1)] = '\0';
  return text.size();
}

std::string report(int scope) {
  Library* library = Library::running();
  if (library == nullptr || (scope != process_scope && scope != thread_scope)) return {};
  Snapshot snapshot = library->reporter().snapshot(
      Reason::api, scope == process_scope ? Detail::full : Detail::brief);
  if (scope == thread_scope) {
    for (DeviceSnapshot& device : snapshot.devices) {
      std::erase_if(device.usage.streams, [](const StreamUsage& stream) {
        return stream.id == 0 || stream.id != this_thread.stream_id();
      });
    }
  }
  return to_json(snapshot);
}

/// A window may come before anything has read SPILLWAY_LOG.
template <class... Arguments>
void warn_of_misuse(Once& once, const char* format, Arguments... arguments) {
  guarded([&] {
    Library::start();
    once.warn(format, arguments...);
    return CUDA_SUCCESS;
  });
}

std::string describe_settings() {
  using Json = nlohmann::ordered_json;
  Json json{{"settings", Json::array()}, {"problems", Json::array()}};
  for (const Setting& setting : settings_table()) {
    json["settings"].push_back({{"variable", setting.variable},
                                {"default", setting.fallback},
                                {"accepts", setting.accepts},
                                {"meaning", setting.meaning}});
  }
  for (const Settings::Problem& problem : Settings::read(environ).problems) {
    json["problems"].push_back(problem.what);
  }
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace
}  // namespace spillway

using namespace spillway;

#define SPILLWAY_EXPORT extern "C" __attribute__((visibility("default")))

SPILLWAY_EXPORT void spillway_push_mode(int mode) {
  static Once no_mode;
  static Once too_deep;
  const bool valid = mode >= 0 && mode <= static_cast<int>(Mode::dedicated);
  if (!valid) {
    warn_of_misuse(no_mode,
                   "spillway_push_mode(%d) changes nothing, as the modes are 0 auto, 1 persistent "
                   "and 2 dedicated",
                   mode);
  }
  if (!windows.open(valid ? std::optional(static_cast<Mode>(mode)) : std::nullopt)) {
    warn_of_misuse(too_deep,
                   "spillway_push_mode changes nothing inside %zu windows; is a spillway_pop_mode "
                   "missing?",
                   Windows::deepest);
  }
}

SPILLWAY_EXPORT void spillway_pop_mode() {
  static Once once;
  if (!windows.close()) warn_of_misuse(once, "%s has no window of this thread to close", __func__);
}

SPILLWAY_EXPORT void* spillway_pool_handle() {
  CUmemoryPool handle = nullptr;
  guarded([&] {
    const Route* route = this_thread.route();
    AsyncPool* pool = route != nullptr ? route->context->device().async_pool() : nullptr;
    if (pool != nullptr) handle = pool->lend_handle();
    return CUDA_SUCCESS;
  });
  return handle;
}

SPILLWAY_EXPORT size_t spillway_report(int scope, char* buffer, size_t size) {
  return print_to(buffer, size, [scope] { return report(scope); });
}

SPILLWAY_EXPORT size_t spillway_trim() {
  size_t bytes = 0;
  guarded([&] {
    for_each_device([&](Device& device) { bytes += device.allocator().trim(); });
    return CUDA_SUCCESS;
  });
  return bytes;
}

// The rest is for the command of the same release only, so that it and the library can't disagree.

/// The settings table, and what is wrong with the present environment.
SPILLWAY_EXPORT size_t spillway_internal_settings(char* buffer, size_t size) {
  return print_to(buffer, size, describe_settings);
}

/// False for text that is no number of bytes.
SPILLWAY_EXPORT bool spillway_internal_size(const char* text, size_t* bytes) {
  const std::optional<Size> size = parse_size(text);
  *bytes = size ? size->bytes : 0;
  return size && size->percent == 0;
}

/// Under the present environment's settings, but for the device limit. False if the host runs out
/// of memory.
SPILLWAY_EXPORT bool spillway_internal_what_if(const Step* steps, size_t count, size_t device_bytes,
                                               WhatIf* answer) {
  return guarded([&] {
           AllocatorOptions options = Settings::read(environ).options_for(device_bytes);
           options.limit = unlimited;
           *answer = what_if({steps, count}, options);
           return CUDA_SUCCESS;
         }) == CUDA_SUCCESS;
}
