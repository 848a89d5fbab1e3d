// Has PyTorch empty its cache, when a device's `CacheTurnover` says that this is due.
//
// The call is made as a Python "pending call": the interpreter runs it in the main thread, between
// two instructions, exactly as if the program had called `torch.cuda.empty_cache()` there. So
// Spillway never takes the GIL or a lock of PyTorch's itself.
#pragma once

namespace spillway {

/// Finds the interpreter. This may wait for the dynamic loader, so the device thread calls it.
/// Returns false if the process runs no Python, in which case the cache can't be emptied.
bool prepare_to_empty_cache();

/// Queues the pending call, unless one is queued already. It may be called under PyTorch's lock.
void empty_cache_soon() noexcept;

}  // namespace spillway
