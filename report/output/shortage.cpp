#include "report/output/shortage.h"

#include "report/base/text.h"

namespace spillway {

Shortage Shortage::of(const OomEvent& oom, const DeviceUsage& usage,
                      const std::optional<TensorUsage>& tensors, const AllocatorOptions& options) {
  Shortage shortage{
      .request = oom.request,
      .live = saturating_sub(usage.bytes_in_use.now, oom.spilled > 0 ? oom.request : 0),
      .spilled = saturating_sub(usage.bytes_spilled.now, oom.spilled),
      .cached = usage.bytes_idle + usage.bytes_native_cached,
      .stranded = usage.bytes_stranded,
      .padding_in_modes = usage.pools.of(PoolKind::persistent).blocks.bytes_padding +
                          usage.pools.of(PoolKind::dedicated).blocks.bytes_padding,
      .outside = usage.bytes_outside,
      .limit = std::min(options.limit, usage.bytes_total),
      .headroom = options.headroom.value_or(0),
      .slices = usage.pools.of(PoolKind::adaptive).blocks.number_allocs};
  for (const PoolUsage& pool : usage.pools) shortage.padding += pool.blocks.bytes_padding;
  if (tensors) {
    shortage.tensors = tensors->bytes_in_use.now;
    shortage.beside_tensors = tensors->bytes_cached + tensors->bytes_fragmented;
  }
  return shortage;
}

std::string Shortage::in_words() const {
  const auto part = [](size_t bytes, const char* what) {
    return bytes > 0 ? " (" + readable_size(bytes) + what + ')' : "";
  };
  return (request > 0 ? readable_size(request) + " was asked for; " : "") + readable_size(live) +
         " was live" + part(spilled, " of it spilled") + ", " + readable_size(cached) +
         " cached, " + readable_size(stranded) + " stranded between live blocks and " +
         readable_size(outside) + " held outside the pools" +
         part(tensors, " of what was live held PyTorch's tensors");
}

}  // namespace spillway
