// What the functions in this folder are made with.
#pragma once

#include <exception>
#include <string>

#define SPILLWAY_EXPORT extern "C" __attribute__((visibility("default")))

namespace spillway {

/// For the command, which has one thread. The text is good until the next answer, and is
/// null if the host runs out of memory.
template <class Json>
const char* answer_with(Json (*describe)()) noexcept try {
  static std::string text;
  text = describe().dump(-1, ' ', false, Json::error_handler_t::replace);
  return text.c_str();
} catch (const std::exception&) {
  return nullptr;
}

}  // namespace spillway
