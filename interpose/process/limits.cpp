#include "interpose/process/limits.h"

#include <nlohmann/json.hpp>

#include "interpose/process/empty_cache.h"
#include "interpose/process/library.h"

namespace spillway {

std::string answer_limit_command(std::string_view size) {
  if (!size.empty()) {
    const std::optional<Size> limit = parse_size(size);
    if (!limit && lower_case(trimmed(size)) != "none") return R"({"is_size_valid": false})";
    Library::running()->registry().set_device_limit(limit);
  }
  nlohmann::json answer{{"is_size_valid", true}, {"devices", nlohmann::json::array()}};
  for_each_device([&](Device& device) {
    const DeviceAllocator::LimitState state = device.allocator().limit_state();
    const DeviceUsage usage = device.allocator().totals();
    answer["devices"].push_back(
        {{"ordinal", device.ordinal()},
         {"bytes_total", usage.bytes_total},
         {"bytes_limit", std::min(device.allocator().limit(), usage.bytes_total)},
         {"bytes_on_device", state.on_device},
         {"bytes_movable", state.movable},
         {"bytes_spilled", usage.bytes_spilled.now},
         {"is_by_use", device.placement() == Placement::use},
         {"is_settled", state.is_settled}});
  });
  return answer.dump();
}

void LimitKeeper::work(ShouldContinue should_continue) {
  DeviceAllocator& allocator = device_.allocator();
  review_share(should_continue);
  const DeviceAllocator::LimitState first = allocator.limit_state();
  has_emptied_while_idle_ &= first.is_idle_beside_others;
  if (!first.is_due || !should_continue()) return;

  const DeviceUsage before = allocator.totals();
  empty_cache_once(first);
  size_t least_share = first.share;
  for (auto state = first; state.is_due && should_continue(); state = allocator.limit_state()) {
    least_share = std::min(least_share, state.share);
    allocator.work_towards_limit();
    review_share(should_continue);
  }

  const DeviceUsage after = allocator.totals();
  if (const size_t yielded = saturating_sub(after.bytes_yielded.now, before.bytes_yielded.now)) {
    device_.oom_reporter().report_yield(yielded, least_share);
  } else if (!first.is_settled && after.bytes_spilled.now > before.bytes_spilled.now &&
             first.on_device > allocator.limit()) {
    device_.oom_reporter().report_lowered_limit(after.bytes_spilled.now - before.bytes_spilled.now);
  }
}

void LimitKeeper::review_share(ShouldContinue should_continue) {
  if (!device_.shares()) return;
  const auto tensors = device_.tensors().live_and_cached();
  device_.allocator().review_share(tensors && !has_emptied_while_idle_ ? tensors->second : 0,
                                   should_continue);
}

/// A busy job would only allocate its cache again, so a share leaves that cache alone. A new limit
/// doesn't, because the cache may be plain memory, and then comes back within the limit.
void LimitKeeper::empty_cache_once(const DeviceAllocator::LimitState& state) {
  constexpr std::chrono::milliseconds longest_wait{500};
  const auto tensors = device_.tensors().live_and_cached();
  if (!tensors || tensors->second < sizing::granule) return;
  const bool is_limit_new = !state.is_settled && state.on_device > device_.allocator().limit();
  const bool is_yield_new = state.is_idle_beside_others && state.on_device > state.share &&
                            !std::exchange(has_emptied_while_idle_, true);
  if (is_limit_new || is_yield_new) empty_cache_now(device_, longest_wait);
}

}  // namespace spillway
