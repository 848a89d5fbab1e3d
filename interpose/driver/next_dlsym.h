// The `dlsym` that ours stands in front of.
#pragma once

namespace spillway {

using DlsymFunction = void* (*)(void* handle, const char* name);

/// Another interposer's if one is loaded after us, or else the C library's. Takes no lock and
/// allocates nothing, as allocators call `dlsym` while they start.
DlsymFunction next_dlsym() noexcept;

}  // namespace spillway
