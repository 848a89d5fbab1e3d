#include "report/output/snapshot.h"

#include <nlohmann/json.hpp>

#include "report/output/frame_table.h"
#include "report/output/history.h"

namespace spillway {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::array reason_names{"exit", "signal", "interval", "spill", "oom", "term", "api"};

/// Serializes `json` as pure ASCII, so that no name in a report can send escape sequences to a
/// terminal. Names and command lines may be invalid UTF-8, and such bytes are replaced.
std::string text_of(const Json& json) {
  return json.dump(1, ' ', true, Json::error_handler_t::replace);
}

Json json_of(const BlockUsage& usage) {
  return {{"number_allocs", usage.number_allocs},
          {"bytes_in_use", usage.bytes_in_use},
          {"bytes_padding", usage.bytes_padding}};
}

Json pool_json(const BlockUsage& usage) { return {{"usage", json_of(usage)}}; }

Json pool_json(const PoolUsage& pool) {
  Json usage = json_of(pool.blocks);
  usage["bytes_reserved"] = pool.bytes_reserved;
  return {{"pages", pool.segments.now},
          {"pages_peak", pool.segments.peak},
          {"largest_alloc", pool.largest_alloc},
          {"usage", usage}};
}

template <class Usage>
Json json_of(const PerPool<Usage>& pools) {
  Json json;
  for (size_t pool = 0; pool < pools.size(); ++pool) {
    json[pool_names[pool]] = pool_json(pools[pool]);
  }
  return json;
}

Json json_of(const PerCall& calls) {
  Json json;
  for (size_t call = 0; call < calls.size(); ++call) {
    json[call_names[call]] = {{"requests", calls[call].requests},
                              {"bytes_in_use", calls[call].bytes_in_use},
                              {"bytes_spilled", calls[call].bytes_spilled.now},
                              {"bytes_spilled_peak", calls[call].bytes_spilled.peak}};
  }
  return json;
}

double to_four_places(double value) {
  return static_cast<double>(static_cast<std::int64_t>(value * 1e4)) / 1e4;
}

/// Returns the leaked bytes of a device, a ledger or a site. In the report at exit, memory that is
/// still live counts as leaked too.
size_t leaked(const auto& usage, Reason reason) {
  return usage.bytes_leaked + (reason == Reason::exit ? usage.bytes_in_use.now : 0);
}

Json json_of(const DeviceSnapshot& device, Reason reason) {
  const DeviceUsage& usage = device.usage;
  Json json{{"ordinal", device.identity.ordinal},
            {"name", device.identity.name},
            {"uuid", device.identity.uuid},
            {"pci_bus_id", device.identity.pci_bus_id},
            {"spill_tier", device.spill_tier}};
  // Plain pairs keep this function's stack frame small. An initializer list of JSON values would
  // take kilobytes, and a report of a spill is written on the program's thread, whose stack may be
  // small.
  const std::pair<const char*, std::uint64_t> figures[] = {
      {"bytes_total", usage.bytes_total},
      {"bytes_free", usage.bytes_free},
      {"bytes_outside", usage.bytes_outside},
      {"bytes_native", usage.bytes_native},
      {"bytes_native_cached", usage.bytes_native_cached},
      {"bytes_allowed", std::min(device.bytes_limit, usage.bytes_total)},
      {"bytes_headroom", usage.bytes_headroom},
      {"requests", usage.requests},
      {"refusals", usage.refusals},
      {"driver_allocs", usage.driver_allocs},
      {"bytes_in_use", usage.bytes_in_use.now},
      {"bytes_in_use_peak", usage.bytes_in_use.peak},
      {"bytes_reserved", usage.bytes_reserved.now},
      {"bytes_reserved_peak", usage.bytes_reserved.peak},
      {"bytes_idle", usage.bytes_idle},
      {"bytes_stranded", usage.bytes_stranded},
      {"bytes_spilled", usage.bytes_spilled.now},
      {"bytes_spilled_peak", usage.bytes_spilled.peak},
      {"bytes_yielded", usage.bytes_yielded.now},
      {"bytes_yielded_peak", usage.bytes_yielded.peak},
      {"bytes_brought_back", usage.bytes_promoted},
      {"bytes_sent_back", usage.bytes_demoted},
      {"bytes_leaked", leaked(usage, reason)},
      {"largest_free_block", usage.largest_free_block}};
  for (const auto& [name, figure] : figures) json[name] = figure;
  json["pools"] = json_of(usage.pools);
  json["calls"] = json_of(usage.calls);
  if (device.traffic) {
    json["host_share_estimate"] = to_four_places(device.traffic->on_host);
    json["host_share_estimate_by_use"] = to_four_places(device.traffic->on_host_by_use);
    if (device.would_use_help) json["advised_placement"] = "use";
  }
  if (const Swaps& swaps = usage.swaps; swaps.pace_before > 0 || swaps.trials_undone > 0) {
    Json& moves = json["swaps"];
    moves = {{"trials_kept", swaps.trials_kept}, {"trials_undone", swaps.trials_undone}};
    if (swaps.pace_before > 0) moves["pace_before"] = to_four_places(swaps.pace_before);
    if (swaps.pace_after > 0) moves["pace_after"] = to_four_places(swaps.pace_after);
  }
  return json;
}

Json json_of(const Account& account, int device) {
  return {{"kind", account.is_cuda_stream() ? "cuda" : "thread"},
          {"id", account.id},
          {"name", account.name},
          {"device", device},
          {"requests", account.requests},
          {"bytes_in_use", account.bytes_in_use.now},
          {"bytes_in_use_peak", account.bytes_in_use.peak},
          {"pools", json_of(account.pools)}};
}

Json figures_of(const SiteUsage& site, std::span<const Period> periods, const Snapshot& snapshot) {
  Json json{{"requests", site.requests},
            {"number_allocs", site.number_allocs},
            {"bytes_in_use", site.bytes_in_use.now},
            {"bytes_in_use_peak", site.bytes_in_use.peak},
            {"bytes_at_peak", site.bytes_at_peak},
            {"bytes_leaked", leaked(site, snapshot.reason)},
            {"bytes_grown", bytes_grown(site, periods)}};
  // The command uses these two figures to recognize a model's passes and the roles of its memory.
  if (!snapshot.frameworks.empty()) {
    json["bytes_near_peak"] = site.near_peak.bytes;
    json["repeat_length"] = site.near_peak.repeat_length;
  }
  return json;
}

Json json_of(const SiteUsage& site, int device, const Snapshot& snapshot,
             std::span<const Period> periods, const Traffic& traffic, FrameTable& table) {
  Json json{{"device", device}};
  json.update(figures_of(site, periods, snapshot));
  table.add_both_forms(json, snapshot.stacks.at(site.site));
  // `Reporter::snapshot` has renamed `no_site` to `unrecorded`, but `traffic` has the original id.
  const SiteId as_counted = site.site == CallSites::unrecorded ? no_site : site.site;
  if (const auto found = traffic.on_host_by_site.find(as_counted);
      found != traffic.on_host_by_site.end()) {
    json["host_share_estimate"] = to_four_places(found->second);
  }
  return json;
}

/// Converts `time` to seconds since the library was loaded, cut to whole microseconds.
double seconds_at(Sample::Clock::time_point time, const Snapshot& snapshot) {
  const double age = std::chrono::duration<double>(snapshot.time - time).count();
  const auto microseconds = static_cast<std::int64_t>(std::max(snapshot.seconds - age, 0.0) * 1e6);
  return static_cast<double>(microseconds) / 1e6;
}

Json history_of(const SiteUsage& site, size_t periods) {
  const std::pair<const char*, std::uint64_t> figures[] = {
      {"requests", site.requests},
      {"bytes_kept", site.bytes_kept},
      {"bytes_near_peak", site.near_peak.bytes},
      {"blocks_near_peak", site.near_peak.blocks},
      {"rises", site.near_peak.rises},
      {"climb_length", site.near_peak.climb_length},
      {"repeat_length", site.near_peak.repeat_length},
      {"last_request", site.last_request}};
  Json json;
  for (const auto& [name, figure] : figures) json[name] = figure;
  for (const PeriodUsage& period : std::span(site.periods).first(periods)) {
    json["bytes_low"].push_back(period.bytes_low);
    json["blocks_low"].push_back(period.blocks_low);
    json["bytes_at_period_peak"].push_back(period.bytes_at_peak);
  }
  return json;
}

Json history_of(std::span<const SiteUsage> sites, std::span<const Period> periods,
                const Snapshot& snapshot, FrameTable& table) {
  Json json;
  for (const Period& period : periods) {
    json["seconds"].push_back(seconds_at(period.end, snapshot));
    json["allocations"].push_back(period.allocations);
  }
  Json& stacks = json["stacks"] = Json::array();
  for (const SiteUsage& site : sites) {
    stacks.emplace_back(history_of(site, periods.size()))["stack"] =
        table.indices_of(snapshot.stacks.at(site.site));
  }
  return json;
}

Json figures_of(const Sample& sample, const Snapshot& snapshot) {
  return {{"seconds", seconds_at(sample.end, snapshot)},
          {"allocations", sample.allocations},
          {"bytes_allocated", sample.bytes_allocated},
          {"bytes_in_use", sample.bytes_in_use.now},
          {"bytes_in_use_low", sample.bytes_in_use_low},
          {"bytes_in_use_peak", sample.bytes_in_use.peak},
          {"bytes_reserved", sample.bytes_reserved.now},
          {"bytes_reserved_peak", sample.bytes_reserved.peak},
          {"bytes_spilled", sample.bytes_spilled.now},
          {"bytes_spilled_peak", sample.bytes_spilled.peak}};
}

Json json_of(const Sample& sample, int device, const Snapshot& snapshot) {
  Json json{{"device", device}};
  json.update(figures_of(sample, snapshot));
  return json;
}

Json json_of(const LedgerUsage& usage, std::span<const SiteUsage> history, const Snapshot& snapshot,
             FrameTable& table) {
  Json json{{"requests", usage.requests()},
            {"number_allocs", usage.number_allocs},
            {"bytes_in_use", usage.bytes_in_use.now},
            {"bytes_in_use_peak", usage.bytes_in_use.peak},
            {"bytes_leaked", leaked(usage, snapshot.reason)},
            {"sites", Json::array()},
            {"timeline", Json::array()}};
  if (snapshot.detail == Detail::brief) return json;
  for (const SiteUsage& site : usage.sites) {
    json["sites"].emplace_back(figures_of(site, usage.periods, snapshot))["stack"] =
        table.indices_of(snapshot.stacks.at(site.site));
  }
  for (const Sample& sample : usage.timeline)
    json["timeline"].push_back(figures_of(sample, snapshot));
  json["stack_history"] = history_of(history, usage.periods, snapshot, table);
  return json;
}

Json tensors_of(const TensorUsage& tensors, std::span<const SiteUsage> history,
                const Snapshot& snapshot, FrameTable& table) {
  Json json{{"bytes_reserved", tensors.bytes_reserved()},
            {"bytes_cached", tensors.bytes_cached},
            {"bytes_fragmented", tensors.bytes_fragmented},
            {"bytes_gradients", tensors.bytes_gradients},
            {"bytes_gradients_at_peak", tensors.bytes_gradients_at_peak},
            {"bytes_beside_at_peak", tensors.bytes_beside_at_peak},
            {"expandable_segments", tensors.is_expandable}};
  json.update(json_of(tensors, history, snapshot, table));
  return json;
}

Json json_of(const SegmentUse& segment, int device) {
  return {{"device", device},
          {"pool", pool_names.at(static_cast<size_t>(segment.kind))},
          {"bytes", segment.extent.size},
          {"bytes_used", segment.bytes_used},
          {"map", segment.map}};
}

Json json_of(const Shortage& shortage) {
  const std::pair<const char*, std::uint64_t> figures[] = {
      {"bytes_in_use", shortage.live},
      {"bytes_spilled", shortage.spilled},
      {"bytes_cached", shortage.cached},
      {"bytes_stranded", shortage.stranded},
      {"bytes_padding", shortage.padding},
      {"bytes_padding_in_modes", shortage.padding_in_modes},
      {"bytes_outside", shortage.outside},
      {"bytes_limit", shortage.limit},
      {"bytes_headroom", shortage.headroom},
      {"bytes_beside_tensors", shortage.beside_tensors},
      {"slices", shortage.slices}};
  Json json;
  for (const auto& [name, figure] : figures) json[name] = figure;
  json["fits_without_pools"] = shortage.fits_without_pools;
  return json;
}

Json json_of(const Event& event, FrameTable& table) {
  Json json{{"seconds", event.seconds},    {"kind", event.kind},       {"device", event.device},
            {"bytes", event.bytes},        {"message", event.message}, {"cause", nullptr},
            {"explanation", Json::array()}};
  if (event.shortage) {
    json["explanation"].push_back(event.shortage->in_words());
    json["figures"] = json_of(*event.shortage);
  }
  for (const OtherProcess& each : event.neighbours) {
    json["neighbours"].push_back(
        {{"pid", each.pid}, {"command", each.command}, {"bytes", each.bytes}});
  }
  table.add_both_forms(json, event.stack);
  return json;
}

/// `run` must come before `command`, which may be long, because `is_report_of_run` is given only
/// the start of a file.
Json json_of(const Process& process, double seconds) {
  const double started = std::chrono::duration<double>(process.started.time_since_epoch()).count();
  return {{"pid", process.pid},         {"host", process.host},
          {"run", process.run},         {"rank", process.rank ? Json(*process.rank) : Json()},
          {"command", process.command}, {"seconds", seconds},
          {"started", started},         {"ranks", process.ranks ? Json(*process.ranks) : Json()}};
}

}  // namespace

std::string to_json(const Snapshot& snapshot) {
  Json report{{"format", report_format},
              {"reason", reason_names.at(static_cast<size_t>(snapshot.reason))},
              {"process", json_of(snapshot.process, snapshot.seconds)},
              {"settings", Json::object()},
              {"frameworks", snapshot.frameworks},
              {"framework_modules", snapshot.framework_modules},
              {"notes", snapshot.notes}};
  FrameTable table;
  if (snapshot.ended_by != nullptr) report["ended_by"] = snapshot.ended_by;
  for (const char* list : {"events", "devices", "streams", "sites", "timeline", "pages"}) {
    report[list] = Json::array();
  }
  for (const auto& [name, value] : snapshot.settings) report["settings"][name] = value;
  for (const DeviceSnapshot& device : snapshot.devices) {
    Json& figures = report["devices"].emplace_back(json_of(device, snapshot.reason));
    if (device.tensors) {
      figures["tensors"] = tensors_of(*device.tensors, device.history_of_tensors, snapshot, table);
    }
    const auto list = [&](const char* name, const auto& entries, auto&&... more) {
      Json& json = report[name];
      for (const auto& entry : entries)
        json.push_back(json_of(entry, device.identity.ordinal, more...));
    };
    list("streams", device.usage.accounts);
    if (snapshot.detail == Detail::brief) continue;
    if (!device.history.empty()) {
      figures["stack_history"] = history_of(device.history, device.usage.periods, snapshot, table);
    }
    list("sites", device.usage.sites, snapshot, device.usage.periods,
         device.traffic.value_or(Traffic{}), table);
    list("timeline", device.usage.timeline, snapshot);
    list("pages", device.segments);
  }
  for (const Event& event : snapshot.events.kept) report["events"].push_back(json_of(event, table));
  report["events_dropped"] = snapshot.events.dropped;
  report["host_memory"] = {{"bytes_held", snapshot.host_memory.now},
                           {"bytes_held_peak", snapshot.host_memory.peak}};
  if (snapshot.pinned) {
    report["pinned"] = json_of(*snapshot.pinned, snapshot.history_of_pinned, snapshot, table);
  }
  if (snapshot.holders) {
    report["holders"] = Json::parse(snapshot.holders->json);
    report["holders_seconds"] = snapshot.holders->seconds;
  }
  report["frame_table"] = table.frames();
  return text_of(report) + '\n';
}

bool is_report_of_run(std::string_view text, const std::string& run) {
  return text.find("\"run\": " + text_of(run)) != std::string_view::npos;
}

}  // namespace spillway
