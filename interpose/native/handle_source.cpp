#include "interpose/native/handle_source.h"

#include "interpose/sync/captures.h"

namespace spillway {

Status HandleSource::allocate() {
  return to_status(
      driver().cuMemCreate(&memory_.handle, memory_.bytes, &memory_.properties, request_.flags));
}

bool HandleSource::may_spill() const noexcept {
  return host_.may_work() && !is_tile_pool() && !(request_.is_pytorch && host_.do_seams_fail());
}

Status HandleSource::spill(size_t& device_bytes, std::string& why_not) {
  const RelaxedCaptureMode relaxed;
  why_not = obstacle();
  if (!why_not.empty()) return Status::out_of_memory;

  Handle on_device = create_device_part(device_bytes);
  const ScopeExit undo([&] {
    if (on_device != 0) retry_once(driver().cuMemRelease, on_device);
  });
  if (on_device == 0) {
    device_bytes = 0;
    probe_seams_with_older_memory();
  }
  if (!may_spill()) {
    why_not = obstacle();
    return Status::out_of_memory;
  }
  Handle on_host = 0;
  const Status status = create_host_part(on_host, memory_.bytes - device_bytes, why_not);
  if (status != Status::ok) return status;
  memory_.host_part = on_device != 0 ? on_host : 0;
  memory_.handle = on_device != 0 ? std::exchange(on_device, 0) : on_host;
  return Status::ok;
}

/// Returns why this request can't spill, or an empty string if nothing is known against it.
std::string HandleSource::obstacle() {
  if (is_tile_pool()) return "the tiles of a sparse array have to stay on the device";
  std::string why = host_.obstacle(request_.has_context);
  if (why.empty() && request_.is_pytorch && host_.do_seams_fail()) {
    why = "this driver can't map host memory beside device memory";
  }
  if (why.empty() || !request_.is_pytorch) return why;
  return why +
         "; remove expandable_segments from PYTORCH_CUDA_ALLOC_CONF, so that tensors can spill "
         "without cuMemCreate";
}

/// Tests whether the driver can copy across a seam between device and host memory, using one of the
/// program's existing device allocations. The new handle will lie wholly on the host, but the
/// program may map it next to such an allocation.
void HandleSource::probe_seams_with_older_memory() {
  if (!request_.has_context || !host_.are_seams_untried()) return;
  const auto [base, size, older] = others_.any_on(memory_.device());
  if (older == nullptr) return;
  if (base == 0) return host_.probe_seams(older->handle, older->bytes, false);
  // The program may have released its handle after mapping it, so get a reference from the mapping.
  Handle retained = 0;
  if (driver().cuMemRetainAllocationHandle(&retained, reinterpret_cast<void*>(base)) !=
      CUDA_SUCCESS)
    return;
  const ScopeExit release([&] { retry_once(driver().cuMemRelease, retained); });
  if (retained == older->handle) host_.probe_seams(retained, older->bytes, false);
}

/// Split memory can't be exported, so nothing is split in a process that has exported a handle.
/// PyTorch's handles are too small for a split to be worth that loss.
Handle HandleSource::create_device_part(size_t& bytes) {
  if (!request_.has_context || request_.is_pytorch || request_.may_be_exported ||
      host_.do_seams_fail()) {
    return 0;
  }
  bytes = round_down(bytes, host_.granularity());
  Handle handle = 0;
  if (bytes == 0 || bytes >= memory_.bytes ||
      driver().cuMemCreate(&handle, bytes, &memory_.properties, request_.flags) != CUDA_SUCCESS) {
    return 0;
  }
  const ScopeExit undo([&] {
    if (handle != 0) retry_once(driver().cuMemRelease, handle);
  });
  host_.probe_seams(handle, bytes, true);
  return host_.do_seams_work() ? std::exchange(handle, 0) : 0;
}

/// Host handles have passed their probe by now. So any error other than a lack of memory is the
/// request's own fault, such as an invalid size, and goes back to the program.
Status HandleSource::create_host_part(Handle& handle, size_t bytes, std::string& why_not) {
  if (!budget_.reserve(bytes, why_not)) return Status::out_of_memory;
  memory_.host_bytes = bytes;
  try {
    budget_.placed(memory_.on_host(), HostBudget::Backing::outside_cgroup);
  } catch (...) {
    budget_.cancel(bytes);
    throw;
  }
  memory_.host_budget = &budget_;
  const CUresult result = host_.create(handle, bytes, memory_.properties, request_.flags);
  if (result == CUDA_SUCCESS) return Status::ok;
  std::exchange(memory_.host_budget, nullptr)->removed(memory_.on_host());
  memory_.host_bytes = 0;
  why_not = "cuMemCreate on the host returned " + error_name(result);
  return to_status(result);
}

}  // namespace spillway
