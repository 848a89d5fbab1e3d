// The program's async, managed, array and virtual-memory allocations. They stay the driver's own,
// and are only counted.
#pragma once

#include <map>
#include <memory>
#include <tuple>

#include "interpose/device.h"

namespace spillway {

class NativeAllocations {
 public:
  /// What the program holds an allocation by. Physical memory can have several handles and
  /// mappings, and lives until the last has gone.
  enum class Hold : std::uint8_t { pointer, array, handle, mapping };
  using Key = std::pair<Hold, std::uint64_t>;

  /// `owner` is the context that it ends with, or null if it outlives them.
  void add(Key key, Device& device, const NativeBlock& block, CUcontext owner);

  /// For stream-ordered memory, which counts for the CUDA stream that it was allocated in.
  void add_in_stream(Key key, Device& device, NativeBlock block, CUstream stream,
                     CUcontext context);

  /// Adds a further hold on whatever `existing` holds. Any address in a mapping stands for it.
  void share(Key existing, Key further, size_t mapped_bytes = 0);

  /// `call` has the driver let go of one hold, or of every mapping in the `span` bytes from `key`.
  /// The hold is taken out first, since the driver may give its number to another thread at once.
  template <class Call>
  CUresult release(Key key, size_t span, Call call) {
    Holds taken = take(key, span);
    const CUresult result = call();
    if (result != CUDA_SUCCESS) put_back(taken);
    return result;
  }

  /// For a stream that is about to be destroyed. What was allocated in it lives on.
  void forget(CUstream stream);
  void forget(CUcontext ended);

 private:
  class Counted;
  struct Held {
    std::shared_ptr<Counted> allocation;
    size_t mapped_bytes = 0;
  };
  using Holds = std::multimap<Key, Held>;

  Holds take(Key key, size_t span);
  void put_back(Holds& taken);
  void insert(Key key, Device& device, const NativeBlock& block, CUcontext owner) REQUIRES(lock_);

  SpinLock lock_;
  Holds holds_ GUARDED_BY(lock_);
  std::map<std::tuple<CUstream, CUcontext, Device*>, StreamUsage*> streams_ GUARDED_BY(lock_);
};

}  // namespace spillway
