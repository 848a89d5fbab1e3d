#include "interpose/spill/host_handles.h"

#include <algorithm>
#include <numeric>

#include "interpose/spill/host_memory.h"
#include "interpose/spill/tier_choice.h"
#include "interpose/spill/tier_probe.h"
#include "pools/core/sizing.h"

namespace spillway {
namespace {

constexpr CUmemAllocationProp plain_handle{.type = CU_MEM_ALLOCATION_TYPE_PINNED};

/// Creates a handle on one NUMA node. GPUDirect RDMA and compression are dropped, as they apply
/// only to device memory. Older drivers can't export host memory as a file descriptor, so if such a
/// request is rejected, it is repeated without the export.
CUresult create_on_node(int node, Handle& handle, size_t bytes, const CUmemAllocationProp& wanted,
                        unsigned long long flags) {
  CUmemAllocationProp properties = wanted;
  properties.location = {CU_MEM_LOCATION_TYPE_HOST_NUMA, node};
  properties.allocFlags.gpuDirectRDMACapable = properties.allocFlags.compressionType = 0;
  const CUresult result = retry_once(driver().cuMemCreate, &handle, bytes, &properties, flags);
  if (result == CUDA_SUCCESS || result == CUDA_ERROR_OUT_OF_MEMORY ||
      wanted.requestedHandleTypes != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
    return result;
  }
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_NONE;
  return driver().cuMemCreate(&handle, bytes, &properties, flags);
}

/// Maps a new host handle, and checks that copies and memsets work on 1 KiB of the mapping. If
/// `on_device` is given, it is mapped directly before the host handle, and the tested bytes
/// straddle the seam between the two.
class MappingProbe {
 public:
  MappingProbe(CUdevice device, const HostHandles& host, size_t host_bytes, Handle on_device = 0,
               size_t device_bytes = 0)
      : device_(device),
        size_(device_bytes + host_bytes),
        tested_device_bytes_(device_bytes > 0 ? half : 0) {
    if (!succeeded("cuMemCreate", host.create(on_host_, host_bytes, plain_handle, 0))) on_host_ = 0;
    if (!call(driver().cuMemAddressReserve, &base_, size_, 0, 0, 0)) base_ = 0;
    if (device_bytes > 0) map(0, device_bytes, on_device);
    map(device_bytes, host_bytes, on_host_);
    test_start_ = base_ + device_bytes - tested_device_bytes_;
  }
  MappingProbe(MappingProbe&&) = delete;

  ~MappingProbe() {
    if (stream_ != nullptr) {
      retry_once(driver().cuStreamSynchronize, stream_);
      retry_once(driver().cuStreamDestroy_v2, stream_);
    }
    for (const Extent& each : mapped_) {
      if (each.size > 0) retry_once(driver().cuMemUnmap, each.base, each.size);
    }
    if (base_ != 0) retry_once(driver().cuMemAddressFree, base_, size_);
    if (on_host_ != 0) retry_once(driver().cuMemRelease, on_host_);
  }

  const ProbeResult& outcome() const noexcept { return outcome_; }

  ProbeResult run(bool may_write_to_device) {
    if (!call(driver().cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING)) stream_ = nullptr;
    // Leave the first `kept` bytes unwritten and unchecked if they hold the program's data.
    const size_t kept = may_write_to_device ? 0 : tested_device_bytes_;
    Bytes expected{};
    std::iota(expected.begin(), expected.end(), 1);
    call(driver().cuMemcpyHtoDAsync_v2, test_start_ + kept, &expected[kept], length - kept,
         stream_);
    expect(test_start_, expected, kept);
    call(driver().cuMemcpyDtoDAsync_v2, test_start_ + 2 * length, test_start_, length, stream_);
    expect(test_start_ + 2 * length, expected, kept);
    expected.fill(0x5A);
    call(driver().cuMemsetD8Async, test_start_ + kept, expected[0], length - kept, stream_);
    expect(test_start_, expected, kept);
    return outcome_;
  }

 private:
  static constexpr size_t half = 512;
  static constexpr size_t length = 2 * half;
  using Bytes = std::array<unsigned char, length>;

  /// Makes a driver call and returns whether it succeeded. After the first failure, makes no more
  /// calls, so that `outcome_` keeps that failure.
  template <class... Parameters>
  bool call(const DriverCall<CUresult(Parameters...)>& real,
            std::type_identity_t<Parameters>... arguments) {
    return outcome_.failure.empty() && succeeded(real.name, retry_once(real, arguments...));
  }

  bool succeeded(const char* name, CUresult result) {
    if (result != CUDA_SUCCESS) outcome_ = {result, name + (" returned " + error_name(result))};
    return result == CUDA_SUCCESS;
  }

  void map(size_t offset, size_t bytes, Handle handle) {
    if (!call(driver().cuMemMap, base_ + offset, bytes, 0, handle, 0)) return;
    mapped_[offset > 0 ? 1 : 0] = {base_ + offset, bytes};
    const CUmemAccessDesc access = full_access_for(device_);
    call(driver().cuMemSetAccess, base_ + offset, bytes, &access, 1);
  }

  void expect(Address address, const Bytes& expected, size_t from) {
    if (call(driver().cuMemcpyDtoHAsync_v2, seen_.data(), address, length, stream_) &&
        call(driver().cuStreamSynchronize, stream_) &&
        !std::equal(seen_.begin() + from, seen_.end(), expected.begin() + from)) {
      outcome_.failure = "a test memcpy or memset produced the wrong bytes";
    }
  }

  CUdevice device_;
  size_t size_;
  size_t tested_device_bytes_;  ///< How many of the tested bytes lie on the device.
  Handle on_host_ = 0;
  CUdeviceptr base_ = 0;
  CUdeviceptr test_start_ = 0;  ///< The first tested byte.
  CUstream stream_ = nullptr;
  std::array<Extent, 2> mapped_{};
  Bytes seen_{};
  ProbeResult outcome_;
};

}  // namespace

HostHandles::HostHandles(CUdevice device, SpillChoice choice) : device_(device) {
  if (const char* obstacle = obstacle_to_spilling(device, choice)) {
    obstacle_ = obstacle;
  } else if (device_attribute(
                 device, CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) == 0) {
    obstacle_ = "this driver doesn't support cuMemCreate in host memory";
  } else {
    // The driver's answer is -1 on a host without NUMA.
    nearest_node_ = std::max(device_attribute(device, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID), 0);
    nodes_ = usable_host_nodes(nearest_node_);
    if (nodes_.empty())
      obstacle_ = "this process isn't allowed to use any of the host's NUMA nodes";
  }
  if (!obstacle_.empty()) verdict_ = Verdict::fails;
}

std::string HostHandles::obstacle(bool has_context) {
  const LockGuard locked(mutex_);
  if (verdict_ != Verdict::untried) return obstacle_;
  MappingProbe trial(device_, *this, granularity());
  const bool was_mapped = trial.outcome().failure.empty();
  const ProbeResult probe = has_context ? trial.run(true) : trial.outcome();
  if (probe.failure.empty()) {
    if (has_context) verdict_ = Verdict::works;
    return {};
  }
  const std::string why = "cuMemCreate in host memory doesn't work: " + probe.failure;
  // A full device may have no room for a stream, which says nothing about the handles.
  if (probe.result == CUDA_ERROR_OUT_OF_MEMORY) return was_mapped ? "" : why;
  verdict_ = Verdict::fails;
  return obstacle_ = why + hint();
}

std::string HostHandles::hint() const {
  std::string text =
      "; in a container, the driver needs permission for the get_mempolicy system call";
  if (nodes_.front() == nearest_node_) return text;
  return text + "; the driver may also require NUMA node " + std::to_string(nearest_node_) +
         ", which this process can't use";
}

void HostHandles::probe_seams(Handle on_device, size_t bytes, bool is_empty) {
  const LockGuard locked(mutex_);
  if (!are_seams_untried()) return;
  const ProbeResult probe =
      MappingProbe(device_, *this, granularity(), on_device, bytes).run(is_empty);
  if (probe.result == CUDA_ERROR_OUT_OF_MEMORY) return;
  seams_ = probe.failure.empty() ? Verdict::works : Verdict::fails;
  if (do_seams_fail()) {
    log(LogLevel::info, "device %d can't map host memory beside device memory: %s", device_,
        probe.failure.c_str());
  }
}

/// NVIDIA's kernel driver can reject any node but the device's nearest as an invalid argument. So
/// if any node was full, the result is CUDA_ERROR_OUT_OF_MEMORY rather than another node's error.
CUresult HostHandles::create(Handle& handle, size_t bytes, const CUmemAllocationProp& wanted,
                             unsigned long long flags) const {
  std::optional<CUresult> failure;
  for (const int node : nodes_) {
    const CUresult result = create_on_node(node, handle, bytes, wanted, flags);
    if (result == CUDA_SUCCESS) return result;
    if (!failure || result == CUDA_ERROR_OUT_OF_MEMORY) failure = result;
  }
  return failure.value_or(CUDA_ERROR_OUT_OF_MEMORY);
}

size_t HostHandles::granularity() const noexcept {
  size_t largest = sizing::granule;
  CUmemAllocationProp properties = plain_handle;
  const CUmemLocation on_host{CU_MEM_LOCATION_TYPE_HOST_NUMA,
                              nodes_.empty() ? nearest_node_ : nodes_.front()};
  for (const CUmemLocation location : {on_host, full_access_for(device_).location}) {
    properties.location = location;
    size_t bytes = 0;
    retry_once(driver().cuMemGetAllocationGranularity, &bytes, &properties,
               CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    largest = std::max(largest, bytes);
  }
  return largest;
}

}  // namespace spillway
