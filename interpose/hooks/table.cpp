#include "interpose/hooks/table.h"

#include <algorithm>
#include <string_view>

#include "interpose/driver/driver.h"

namespace spillway {
namespace {

struct Hook {
  std::string_view name;
  void* (*ours)();
  void* (*real)();
};

#define SPILLWAY_HOOK(name) \
  {#name, [] { return reinterpret_cast<void*>(&::name); }, [] { return driver().name.address; }},
constexpr Hook hooks[] = {SPILLWAY_HOOKED_CALLS(SPILLWAY_HOOK)};
#undef SPILLWAY_HOOK

}  // namespace

bool is_hooked_name(const char* name) noexcept {
  if (name == nullptr || name[0] != 'c' || name[1] != 'u') return false;
  return std::ranges::count(hooks, name, &Hook::name) > 0;
}

void* hook_instead_of(void* address) noexcept {
  if (address == nullptr) return nullptr;
  for (const Hook& hook : hooks) {
    if (hook.real() == address) return hook.ours();
  }
  return address;
}

bool is_hook_without_call(const void* address) noexcept {
  return std::ranges::any_of(
      hooks, [&](const Hook& hook) { return hook.ours() == address && hook.real() == nullptr; });
}

}  // namespace spillway
