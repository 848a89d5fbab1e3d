#include "interpose/spill/tier_probe.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "interpose/sync/captures.h"
#include "pools/core/sizing.h"

namespace spillway {
namespace {

constexpr size_t row = 512;  // Also the pitch, so that every call covers the same bytes.
constexpr size_t rows = 2;
constexpr size_t length = row * rows;

using Bytes = std::span<unsigned char, length>;

Bytes bytes_at(CUdeviceptr address) {
  return Bytes(reinterpret_cast<unsigned char*>(address), length);
}

CUDA_MEMCPY2D rectangle(CUdeviceptr to, CUmemorytype to_type, CUdeviceptr from,
                        CUmemorytype from_type) {
  CUDA_MEMCPY2D copy{};
  copy.srcMemoryType = from_type;
  copy.srcDevice = from;
  copy.srcHost = bytes_at(from).data();
  copy.dstMemoryType = to_type;
  copy.dstDevice = to;
  copy.dstHost = bytes_at(to).data();
  copy.srcPitch = copy.dstPitch = copy.WidthInBytes = row;
  copy.Height = rows;
  return copy;
}

/// Clears the calls that take no stream, so that the probe skips them. They use the default stream,
/// which would invalidate a capture and wait for the program's work.
void remove_plain_calls(Driver& calls) {
  const auto remove = [](auto&... call) { ((call.address = nullptr), ...); };
  remove(calls.cuMemcpy, calls.cuMemcpyHtoD_v2, calls.cuMemcpyDtoH_v2, calls.cuMemcpyDtoD_v2,
         calls.cuMemcpy2D_v2, calls.cuMemsetD8_v2, calls.cuMemsetD16_v2, calls.cuMemsetD32_v2,
         calls.cuMemsetD2D8_v2, calls.cuMemsetD2D16_v2, calls.cuMemsetD2D32_v2);
}

class Probe {
 public:
  Probe(const SpillTier& tier, CUdevice device, bool may_wait, bool has_limit)
      : may_wait_(may_wait && no_capture_), tier_(tier) {
    if (!may_wait_) remove_plain_calls(real_);
    // On a full device the next two calls may fail. The probe then uses the default stream, and
    // copies only within the tier's own memory.
    if (real_.cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING) != CUDA_SUCCESS) stream_ = nullptr;
    if (may_wait && !has_limit && real_.cuMemAlloc_v2(&on_device_, length) != CUDA_SUCCESS)
      on_device_ = 0;
    if (stream_ == nullptr && !may_wait_) {
      succeeded("creating a stream", CUDA_ERROR_OUT_OF_MEMORY);
      return;
    }
    mapped_ = succeeded("allocating a test block", tier.place(device, extent_));
  }
  Probe(Probe&&) = delete;

  ~Probe() {
    if (mapped_) {
      finish();
      tier_.unmap(extent_);
    }
    if (on_device_ != 0) retry_once(real_.cuMemFree_v2, on_device_);
    if (stream_ != nullptr) real_.cuStreamDestroy_v2(stream_);
  }

  ProbeResult run() {
    try_sets();
    try_host_copies();
    try_device_copies(source() + 2 * length);
    if (on_device_ != 0) try_device_copies(on_device_);
    return outcome_;
  }

 private:
  CUdeviceptr source() const { return extent_.base; }
  CUdeviceptr target() const { return extent_.base + length; }

  void try_sets() {
    constexpr unsigned char d8 = 0x5A;
    constexpr unsigned short d16 = 0x5A5A;
    constexpr unsigned d32 = 0x5A5A5A5A;
    const CUdeviceptr at = target();
    const auto set = [&](const char* name, const auto& call, auto... arguments) {
      if (!outcome_.failure.empty()) return;
      std::ranges::fill(bytes_at(source()), d8);
      check(name, [&] { return call(at, arguments...); });
    };
    set("cuMemsetD8", real_.cuMemsetD8_v2, d8, length);
    set("cuMemsetD16", real_.cuMemsetD16_v2, d16, length / 2);
    set("cuMemsetD32", real_.cuMemsetD32_v2, d32, length / 4);
    set("cuMemsetD8Async", real_.cuMemsetD8Async, d8, length, stream_);
    set("cuMemsetD16Async", real_.cuMemsetD16Async, d16, length / 2, stream_);
    set("cuMemsetD32Async", real_.cuMemsetD32Async, d32, length / 4, stream_);
    set("cuMemsetD2D8", real_.cuMemsetD2D8_v2, row, d8, row, rows);
    set("cuMemsetD2D16", real_.cuMemsetD2D16_v2, row, d16, row / 2, rows);
    set("cuMemsetD2D32", real_.cuMemsetD2D32_v2, row, d32, row / 4, rows);
    set("cuMemsetD2D8Async", real_.cuMemsetD2D8Async, row, d8, row, rows, stream_);
    set("cuMemsetD2D16Async", real_.cuMemsetD2D16Async, row, d16, row / 2, rows, stream_);
    set("cuMemsetD2D32Async", real_.cuMemsetD2D32Async, row, d32, row / 4, rows, stream_);
  }

  void try_host_copies() {
    const auto host = reinterpret_cast<CUdeviceptr>(on_host_.data());
    round_trip("cuMemcpyDtoH or HtoD", host, [&](CUdeviceptr to, CUdeviceptr from) {
      return to == host ? real_.cuMemcpyDtoH_v2(on_host_.data(), from, length)
                        : real_.cuMemcpyHtoD_v2(to, on_host_.data(), length);
    });
    round_trip("cuMemcpyDtoHAsync or HtoDAsync", host, [&](CUdeviceptr to, CUdeviceptr from) {
      return to == host ? real_.cuMemcpyDtoHAsync_v2(on_host_.data(), from, length, stream_)
                        : real_.cuMemcpyHtoDAsync_v2(to, on_host_.data(), length, stream_);
    });
    try_general_copies(host, CU_MEMORYTYPE_HOST);
  }

  void try_device_copies(CUdeviceptr via) {
    round_trip("cuMemcpyDtoD", via, [&](CUdeviceptr to, CUdeviceptr from) {
      return real_.cuMemcpyDtoD_v2(to, from, length);
    });
    round_trip("cuMemcpyDtoDAsync", via, [&](CUdeviceptr to, CUdeviceptr from) {
      return real_.cuMemcpyDtoDAsync_v2(to, from, length, stream_);
    });
    try_general_copies(via, CU_MEMORYTYPE_DEVICE);
  }

  /// Tries the copy calls that accept both host and device memory.
  void try_general_copies(CUdeviceptr via, CUmemorytype via_type) {
    const auto type = [&](CUdeviceptr end) { return end == via ? via_type : CU_MEMORYTYPE_DEVICE; };
    round_trip("cuMemcpy", via,
               [&](CUdeviceptr to, CUdeviceptr from) { return real_.cuMemcpy(to, from, length); });
    round_trip("cuMemcpyAsync", via, [&](CUdeviceptr to, CUdeviceptr from) {
      return real_.cuMemcpyAsync(to, from, length, stream_);
    });
    for (const bool async : {false, true}) {
      round_trip(
          async ? "cuMemcpy2DAsync" : "cuMemcpy2D", via, [&](CUdeviceptr to, CUdeviceptr from) {
            const CUDA_MEMCPY2D copy = rectangle(to, type(to), from, type(from));
            return async ? real_.cuMemcpy2DAsync_v2(&copy, stream_) : real_.cuMemcpy2D_v2(&copy);
          });
    }
  }

  /// Copies a new pattern from the tier to `via`, and from there back to the tier.
  template <class Copy>
  void round_trip(const char* name, CUdeviceptr via, Copy copy) {
    if (!outcome_.failure.empty()) return;
    const Bytes pattern = bytes_at(source());
    std::iota(pattern.begin(), pattern.end(), ++patterns_);
    check(name, [&] {
      const CUresult result = copy(via, source());
      return result != CUDA_SUCCESS ? result : copy(target(), via);
    });
  }

  /// Runs `call`, which must make the target's bytes equal the source's. A call that this driver
  /// lacks is skipped, because the program can't make it either.
  template <class Call>
  void check(const char* name, Call call) {
    std::ranges::fill(bytes_at(target()), 0);
    const CUresult result = call();
    if (result == missing_call || !succeeded(name, result) || !succeeded(name, finish())) return;
    if (std::ranges::equal(bytes_at(target()), bytes_at(source()))) return;
    outcome_.failure.assign(name).append(" produced the wrong bytes");
  }

  /// Waits for the probe's work. Sets and device-to-device copies may return before they have run,
  /// even those without "Async" in their names.
  CUresult finish() const {
    const CUresult result = retry_once(real_.cuStreamSynchronize, stream_);
    if (result != CUDA_SUCCESS || !may_wait_) return result;
    return retry_once(real_.cuStreamSynchronize, nullptr);
  }

  bool succeeded(const char* name, CUresult result) {
    if (result != CUDA_SUCCESS) outcome_ = {result, name + (" returned " + error_name(result))};
    return result == CUDA_SUCCESS;
  }

  const NoCaptureGuard no_capture_;
  const bool may_wait_;
  Driver real_ = driver();
  const SpillTier& tier_;
  CUstream stream_ = nullptr;
  CUdeviceptr on_device_ = 0;
  std::array<unsigned char, length> on_host_{};
  Extent extent_{.size = sizing::granule};
  bool mapped_ = false;
  unsigned char patterns_ = 0;
  ProbeResult outcome_;
};

}  // namespace

ProbeResult probe_tier(const SpillTier& tier, CUdevice device, bool may_wait, bool has_limit) {
  // Wait for the program's queued work first, under a guard of its own. A new capture waits for a
  // guard for only a second, which a long wait inside the probe's guard would use up.
  if (const NoCaptureGuard no_capture; no_capture && may_wait)
    driver().cuStreamSynchronize(nullptr);
  // A `Probe` is too large for a thread with a small stack.
  return std::make_unique<Probe>(tier, device, may_wait, has_limit)->run();
}

}  // namespace spillway
