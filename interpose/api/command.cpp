// What the `spillway` command asks, so that it and the library can't disagree. These functions are
// for the command of the same release only.
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "interpose/api/exported.h"
#include "interpose/hooks/hook.h"
#include "interpose/settings/settings.h"
#include "pools/what_if.h"

using namespace spillway;

namespace {

using Json = nlohmann::ordered_json;

Json describe_settings() {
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
  return json;
}

}  // namespace

/// The settings table, and what is wrong with the present environment.
SPILLWAY_EXPORT const char* spillway_internal_settings() { return answer_with(describe_settings); }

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
