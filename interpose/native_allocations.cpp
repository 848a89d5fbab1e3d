#include "interpose/native_allocations.h"

#include <array>
#include <cstdio>

namespace spillway {
namespace {

std::string name_of(CUstream stream) {
  if (stream == CU_STREAM_LEGACY) return "default";
  std::array<char, 24> text{};
  std::snprintf(text.data(), text.size(), "%p", static_cast<void*>(stream));
  return text.data();
}

void close_stream(const auto& entry) {
  const auto& [stream, context, device] = entry.first;
  device->allocator().close_stream(entry.second->id, name_of(stream));
}

}  // namespace

/// Counts an allocation in its device's figures for as long as this lives.
class NativeAllocations::Counted {
 public:
  Counted(Device& device, const NativeBlock& block, CUcontext owner)
      : owner(owner), device_(device), block_(block) {
    device_.allocator().count(block_);
  }
  Counted(Counted&&) = delete;
  ~Counted() {
    DeviceAllocator& allocator = device_.allocator();
    if (!allocator.arena().is_locked_by_this_thread()) allocator.discount(block_, leaked);
  }

  CUcontext owner;
  bool leaked = false;

 private:
  Device& device_;
  NativeBlock block_;
};

void NativeAllocations::add(Key key, Device& device, const NativeBlock& block, CUcontext owner) {
  const LockGuard locked(lock_);
  insert(key, device, block, owner);
}

void NativeAllocations::add_in_stream(Key key, Device& device, NativeBlock block, CUstream stream,
                                      CUcontext context) {
  const LockGuard locked(lock_);
  auto found = streams_.find({stream, context, &device});
  if (found == streams_.end()) {
    StreamUsage& usage = device.allocator().open_stream(new_stream_id(), 0, name_of(stream));
    found = streams_.emplace(std::tuple(stream, context, &device), &usage).first;
  }
  block.stream = found->second;
  insert(key, device, block, nullptr);
}

void NativeAllocations::insert(Key key, Device& device, const NativeBlock& block, CUcontext owner) {
  if (block.bytes == 0) return;
  holds_.erase(key);  // A graph can free memory unseen.
  holds_.emplace(key, Held{std::make_shared<Counted>(device, block, owner)});
}

void NativeAllocations::share(Key existing, Key further, size_t mapped_bytes) {
  const LockGuard locked(lock_);
  const auto above = holds_.upper_bound(existing);
  if (above == holds_.begin()) return;
  const auto& [key, held] = *std::prev(above);
  if (key == existing ||
      (key.first == existing.first && existing.second - key.second < held.mapped_bytes)) {
    holds_.emplace(further, Held{held.allocation, mapped_bytes});
  }
}

NativeAllocations::Holds NativeAllocations::take(Key key, size_t span) {
  Holds taken;
  const LockGuard locked(lock_);
  for (auto next = holds_.lower_bound(key); next != holds_.end();) {
    if (next->first.first != key.first || next->first.second - key.second >= span) break;
    taken.insert(holds_.extract(next++));
    if (key.first != Hold::mapping) break;
  }
  return taken;
}

void NativeAllocations::put_back(Holds& taken) {
  const LockGuard locked(lock_);
  holds_.merge(taken);
}

void NativeAllocations::forget(CUstream stream) {
  const LockGuard locked(lock_);
  auto each = streams_.lower_bound({stream, nullptr, nullptr});
  for (; each != streams_.end() && std::get<CUstream>(each->first) == stream;
       each = streams_.erase(each)) {
    close_stream(*each);
  }
}

void NativeAllocations::forget(CUcontext ended) {
  const LockGuard locked(lock_);
  std::erase_if(holds_, [&](const auto& entry) {
    Counted& allocation = *entry.second.allocation;
    allocation.leaked = allocation.owner == ended;
    return allocation.leaked;
  });
  std::erase_if(streams_, [&](const auto& entry) {
    if (std::get<CUcontext>(entry.first) != ended) return false;
    close_stream(entry);
    return true;
  });
}

}  // namespace spillway
