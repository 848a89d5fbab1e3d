// Looks hooks up by name, and by the address of the driver's call that they replace.
#pragma once

namespace spillway {

/// Null if there is none.
void* hook_named(const char* name) noexcept;

/// Our hook if `address` is that of a hooked call in the real driver, and otherwise `address`.
/// Going by address settles which version of a call the driver has chosen.
void* hook_instead_of(void* address) noexcept;

/// Whether `address` is a hook whose call no loaded driver has.
bool is_hook_without_call(const void* address) noexcept;

}  // namespace spillway
