// One context's blocks from its device's async pool.
#pragma once

#include "interpose/driver/async_pool.h"
#include "interpose/driver/device_pages.h"
#include "interpose/driver/own_stream.h"

namespace spillway {

class AsyncPages final : public Reservoir {
 public:
  AsyncPages(DevicePages& context, AsyncPool& pool) : context_(context), pool_(pool) {}

  Status draw(size_t bytes, size_t most_held, Extent& extent) override;
  void put_back(const Extent& extent) noexcept override;
  void trim_to(size_t bytes) noexcept override;
  bool is_quiet() noexcept override { return context_.is_quiet({.lifetime = drawn_in_}); }
  size_t held() const noexcept override { return pool_.held(); }
  void refresh() noexcept override { pool_.refresh(); }

  /// Needs `context_lifetimes` alone.
  void end() noexcept;

 private:
  DevicePages& context_;
  AsyncPool& pool_;
  OwnStream stream_;
  std::atomic<std::uint64_t> drawn_in_{unlimited};  ///< The context's lifetime at the last draw.
};

}  // namespace spillway
