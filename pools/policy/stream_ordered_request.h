// The slow path's adapter for `cuMemAllocAsync` and its kin. The program's own pool serves such a
// request where it can. Otherwise the request gets a stand-in: a block of Spillway's in place of
// the pool's. The outcome then has the stand-in's address.
#pragma once

#include "pools/policy/native_request.h"

namespace spillway {

/// The program's pool, for one request.
class StreamOrderedSource : public NativeSource {
 public:
  /// Whether a block of Spillway's will do in place of the pool's.
  virtual bool accepts_stand_in() const noexcept = 0;

  /// The address of the block that `allocate` has made.
  virtual Address address() const noexcept = 0;

  /// How much of the pool's cache this request's stream can have at once.
  virtual size_t reusable() const noexcept = 0;

  /// Frees that block again, and returns whether it could.
  virtual bool undo() noexcept ARENA_UNLOCKED = 0;
};

class StreamOrderedRequest final : public NativeRequest {
 public:
  StreamOrderedRequest(Policies& device, StreamOrderedSource& source, const NativeCall& call)
      : NativeRequest(device, source, call), pool_(source) {}

  bool allocate_as_usual() override ARENA_LOCKED;
  bool allocate_on_device(Headroom kind) override ARENA_LOCKED;
  bool spill(Headroom kind) override ARENA_LOCKED;
  size_t cost(size_t headroom) const noexcept override ARENA_LOCKED;

  bool may_spill() const noexcept override {
    return may_stand_in() && heap_->backends.spill.may_spill();
  }

 private:
  void release_idle_segments() override ARENA_LOCKED;
  bool keep_allocation(size_t headroom, size_t tolerated) override ARENA_LOCKED;

  /// Makes a request for a stand-in, and passes it to `serve`. Returns whether it has been served.
  bool stand_in(auto serve) ARENA_LOCKED;

  bool may_stand_in() const noexcept {
    return !options.resident && heap_ != nullptr && heap_->stand_ins != nullptr &&
           pool_.accepts_stand_in();
  }

  /// Under SPILLWAY_PLACEMENT=use a request gets a stand-in even on the device, as the pool's
  /// blocks can't move. That ends with the first spill. The driver's pool packs temporaries more
  /// tightly than segments can, which on a full device gains more than moving them would.
  bool prefers_stand_in() const noexcept ARENA_LOCKED;

  StreamOrderedSource& pool_;
};

}  // namespace spillway
