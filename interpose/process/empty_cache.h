// Has PyTorch empty its cache, when a device's `CacheTurnover` says that this is due, or when the
// job has to give device memory up.
//
// For a running job the call is made as a Python "pending call": the interpreter runs it in the
// main thread, between two instructions, exactly as if the program had called
// `torch.cuda.empty_cache()` there. So Spillway then takes neither the GIL nor a lock of PyTorch's
// itself.
#pragma once

#include <chrono>

namespace spillway {

class Device;

/// Finds the interpreter. This may wait for the dynamic loader, so the device thread calls it.
/// Returns false if the process runs no Python, in which case the cache can't be emptied.
bool prepare_to_empty_cache();

/// Queues the pending call, unless one is queued already. It may be called under PyTorch's lock.
void empty_cache_soon() noexcept;

/// Empties the cache from a new thread, since the main thread of an idle job runs no instructions.
/// Waits for that for no longer than `longest`, as the program may be holding the GIL.
void empty_cache_now(Device& device, std::chrono::milliseconds longest);

}  // namespace spillway
