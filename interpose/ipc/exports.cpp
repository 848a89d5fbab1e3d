#include "interpose/ipc/exports.h"

#include <system_error>

#include "interpose/driver/driver.h"
#include "report/log.h"

namespace spillway {

CUresult Exports::handle_for(Allocator& allocator, const Location& block, CUipcMemHandle& handle) {
  CUipcMemHandle page{};
  if (const CUresult result = driver().cuIpcGetMemHandle(&page, block.page.base)) return result;

  const std::lock_guard locked(lock_);
  for (auto [each, end] = exports_.equal_range(block.base); each != end; ++each) {
    if (each->second.allocator == &allocator && each->second.block_id == block.id) {
      handle = each->second.handle;
      return CUDA_SUCCESS;
    }
  }
  try {
    handle = allocator.claim_page_handle(block)
                 ? page
                 : records_.publish({page, block.base - block.page.base, block.size});
  } catch (const std::system_error& error) {
    static Once once;
    once.warn(
        "cuIpcGetMemHandle can't export a slice without shared memory (%s); "
        "SPILLWAY_POOL=exclusive needs none",
        error.what());
    return CUDA_ERROR_OPERATING_SYSTEM;
  }
  exports_.emplace(block.base, Export{&allocator, block.id, handle});
  any_ = true;
  return CUDA_SUCCESS;
}

void Exports::prune_between(Address first, Address last) {
  const std::lock_guard locked(lock_);
  for (auto next = exports_.lower_bound(first); next != exports_.end() && next->first <= last;) {
    const auto entry = next++;
    const auto& [allocator, block_id, handle] = entry->second;
    const std::optional<Location> now = allocator->locate(entry->first);
    if (now && now->id == block_id) continue;
    if (is_token(handle)) records_.withdraw(handle);
    exports_.erase(entry);
  }
  any_ = !exports_.empty();
}

}  // namespace spillway
