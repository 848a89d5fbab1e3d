#include "interpose/loader/table.h"

#include <algorithm>

extern "C" [[gnu::visibility("hidden")]] const char spillway_entry_points[];

namespace spillway {
namespace {

#define SPILLWAY_ROW(name) {#name, [](Driver& calls) -> void*& { return calls.name.address; }},
// The hooked calls come first, in the same order as their entry points in entry.cpp.
constexpr CallRow rows[] = {SPILLWAY_HOOKED_CALLS(SPILLWAY_ROW) SPILLWAY_OTHER_CALLS(SPILLWAY_ROW)};
#undef SPILLWAY_ROW

#define SPILLWAY_NAME(name) #name,
constexpr size_t hooked_count = std::size({SPILLWAY_HOOKED_CALLS(SPILLWAY_NAME)});
#undef SPILLWAY_NAME

Address first_entry_point() { return reinterpret_cast<Address>(spillway_entry_points); }

}  // namespace

bool CallRow::is_hooked() const noexcept { return this < rows + hooked_count; }

Address CallRow::entry_point(const DriverLibrary& library) const noexcept {
  const size_t index =
      (this - rows) * driver_libraries.size() + (&library - driver_libraries.data());
  return first_entry_point() + index * entry_point_size;
}

std::span<const CallRow> hooked_calls() noexcept { return {rows, hooked_count}; }

const CallRow* call_named(const char* name) noexcept {
  // Reject most names cheaply: this runs for every binding of a module, which may have a million.
  if (name[0] != 'c' || name[1] != 'u') return nullptr;
  const CallRow* found = std::ranges::find(rows, std::string_view(name), &CallRow::name);
  return found != std::end(rows) ? found : nullptr;
}

DriverLibrary* library_of_entry_point(Address address) noexcept {
  const size_t index = (address - first_entry_point()) / entry_point_size;
  if (index >= hooked_count * driver_libraries.size()) return nullptr;
  return &driver_libraries[index % driver_libraries.size()];
}

}  // namespace spillway
