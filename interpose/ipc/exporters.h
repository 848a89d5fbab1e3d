// Predicts whether this process will export memory with legacy CUDA IPC (`cuIpcGetMemHandle` or
// `cudaIpcGetMemHandle`, the "export calls"), which decides what kind of memory its requests get.
//
// Two needs conflict on a nearly full device. Movable memory, such as managed memory, can be
// evicted to make room for a CUDA module that loads later, but can't be exported. Plain device
// memory can't make room, but a plain block with a segment to itself exports exactly as it does
// without Spillway. See "Headroom" in docs/spilling.md.
#pragma once

#include <array>
#include <atomic>

#include "pools/base/thread_safety.h"
#include "pools/core/options.h"
#include "report/stacks/elf_image.h"

namespace spillway {

/// Gathers the evidence from the loaded modules (the program and its shared libraries): which
/// functions they import, and which they look up at run time.
class Exporters {
 public:
  /// How likely the process is to export, from least to most. The code compares these values.
  enum class Evidence : std::uint8_t {
    /// No module imports an export call, or looks up any driver function by name.
    cannot_export,

    /// A module looks up driver functions by name, as `ctypes` does, but no export call so far.
    not_so_far,

    /// A module has looked up the whole API, as a static CUDA runtime does, so its look-up of an
    /// export call proves nothing.
    unknown,

    /// A module imports an export call, or has looked one up specifically.
    may_export,

    /// The process has called `cuIpcGetMemHandle`.
    has_exported
  };

  /// Incremented whenever the evidence may have changed, so that a request can cheaply check
  /// whether `evidence` needs to be called again.
  static inline constinit std::atomic<std::uint64_t> changes{1};

  /// Records that the code at `caller` has looked up `name` with `dlsym` or `cuGetProcAddress`.
  /// This takes no lock.
  static void note_look_up(const char* name, Address caller) noexcept;
  static void note_export() noexcept;

  /// Returns the current evidence. This takes the dynamic loader's lock on its list of modules,
  /// which comes before Spillway's locks in the lock order.
  Evidence evidence();

 private:
  /// A lock-free set of the return addresses from which some kind of look-up was made. Its capacity
  /// is fixed. After it overflows, any module has to be assumed to have made such a look-up.
  class ReturnAddresses {
   public:
    void add(Address caller) noexcept;
    bool has_overflowed() const noexcept { return has_overflowed_; }
    bool any_in(const dl_phdr_info& module) const noexcept;

   private:
    std::array<std::atomic<Address>, 64> addresses_{};
    std::atomic<bool> has_overflowed_{false};
  };

  Evidence read_modules() REQUIRES(mutex_);

  /// The code that has looked up an export call, the whole API (see `rare_call`), and any driver
  /// function at all, in that order.
  static ReturnAddresses export_look_ups_;
  static ReturnAddresses whole_api_look_ups_;
  static ReturnAddresses driver_look_ups_;
  static inline constinit std::atomic<bool> has_exported_{false};

  /// Lock order: take this after the dynamic loader's lock on its list of modules.
  Mutex mutex_;
  std::uint64_t changes_seen_ GUARDED_BY(mutex_) = 0;
  Evidence evidence_ GUARDED_BY(mutex_) = Evidence::cannot_export;

  // Each module's imports are read only once. The loader appends new modules to its list, so a
  // count is enough to tell which are new, until a module is unloaded. Once any module is found to
  // import an export call, the evidence stays at `may_export` and the modules aren't read again.
  bool is_export_call_imported_ GUARDED_BY(mutex_) = false;
  size_t modules_read_ GUARDED_BY(mutex_) = 0;
  std::uint64_t unloads_seen_ GUARDED_BY(mutex_) = 0;
};

/// Returns the kind of memory that a request gets when it falls in the headroom, the device memory
/// that is kept free for CUDA modules and kernels' local memory.
///
/// `is_for_a_cache` says that the request comes from a framework's caching allocator. Such a
/// cache's small requests hold small tensors, which are seldom exported.
constexpr InHeadroom memory_in_headroom(Exporters::Evidence evidence, bool is_for_a_cache) {
  switch (evidence) {
    using enum Exporters::Evidence;
    case cannot_export:
      return InHeadroom::movable_early;
    case not_so_far:
      return InHeadroom::movable;
    case unknown:
      return InHeadroom::movable_if_small;
    case may_export:
      return is_for_a_cache ? InHeadroom::movable_if_small : InHeadroom::plain;
    default:
      return InHeadroom::plain;
  }
}

/// Returns whether each large block should get a segment to itself, so that it can be exported with
/// the driver's own IPC handle, which a process without Spillway can open.
constexpr bool large_blocks_get_own_segments(Exporters::Evidence evidence) {
  return evidence >= Exporters::Evidence::may_export;
}

}  // namespace spillway
