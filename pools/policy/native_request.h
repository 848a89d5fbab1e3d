// The slow path's adapter for `cuMemCreate` and arrays: a request that the driver serves itself. It
// counts against the same budget as the pools.
#pragma once

#include "pools/policy/slow_path.h"

namespace spillway {

/// The driver's side of one native request.
class NativeSource {
 public:
  virtual ~NativeSource() = default;

  /// Makes the program's own call.
  virtual Status allocate() ARENA_UNLOCKED = 0;

  /// Puts up to `device_bytes` on the device and the rest on the host, and leaves in `device_bytes`
  /// how many it put on the device. A source that can't spill fails, and gives the reason.
  virtual Status spill(size_t& device_bytes, std::string& why_not) ARENA_UNLOCKED = 0;
  virtual bool may_spill() const noexcept { return false; }

  /// Whether the program has asked for memory that it can export.
  virtual bool is_exportable() const noexcept { return false; }
};

/// What a hook knows of a native request.
struct NativeCall {
  NativeBlock& block;    ///< The budget counts it if the driver serves the request.
  Heap* heap = nullptr;  ///< The current context's heap, if that context is on this device.
  AllocOptions options;
};

class NativeRequest : public SlowRequest {
 public:
  NativeRequest(Policies& device, NativeSource& source, const NativeCall& call);

  bool allocate_as_usual() override ARENA_LOCKED;
  bool reclaim_and_allocate() override ARENA_LOCKED;
  bool allocate_on_device(Headroom kind) override ARENA_LOCKED;
  bool spill(Headroom kind) override ARENA_LOCKED;
  bool observe() override ARENA_LOCKED;

  bool may_spill() const noexcept override { return !options.resident && source_.may_spill(); }
  bool must_stay_on_device() const noexcept override ARENA_LOCKED { return !may_spill(); }
  size_t cost(size_t /*headroom*/) const noexcept override ARENA_LOCKED { return bytes; }

 protected:
  /// Gives the pools' idle segments back to the driver. It waits for the GPU.
  virtual void release_idle_segments() ARENA_LOCKED;

  /// For after the driver has served the request. Returns false if it has freed the memory again,
  /// because the driver has taken the process more than `tolerated` bytes into the headroom.
  virtual bool keep_allocation(size_t /*headroom*/, size_t /*tolerated*/) ARENA_LOCKED {
    return true;
  }

  Policies& device_;
  Arena& arena_;
  Budget& budget_;
  NativeBlock& block_;
  Heap* heap_;

 private:
  bool ask_the_driver(size_t headroom) ARENA_LOCKED;
  void count_block() ARENA_LOCKED;

  NativeSource& source_;
};

}  // namespace spillway
