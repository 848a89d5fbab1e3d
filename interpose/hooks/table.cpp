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

#define SPILLWAY_ROW(name) \
  {#name, [] { return reinterpret_cast<void*>(&::name); }, [] { return driver().name.address; }},
constexpr Hook hooks[] = {SPILLWAY_HOOKED_CALLS(SPILLWAY_ROW)};
#undef SPILLWAY_ROW

}  // namespace

void* hook_named(const char* name) noexcept {
  const Hook* found = std::ranges::find(hooks, name, &Hook::name);
  return found != std::end(hooks) ? found->ours() : nullptr;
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
