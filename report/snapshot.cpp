#include "report/snapshot.h"

#include <nlohmann/json.hpp>

namespace spillway {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::array<const char*, 4> reason_names{"exit", "signal", "oom", "api"};

/// Names and command lines need not be UTF-8.
std::string text_of(const Json& json) {
  return json.dump(1, ' ', false, Json::error_handler_t::replace);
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
  return {{"pages", pool.pages.now},
          {"pages_peak", pool.pages.peak},
          {"largest_alloc", pool.largest_alloc},
          {"usage", usage}};
}

template <class Usage>
Json json_of(const PerPool<Usage>& pools) {
  Json json;
  for (size_t pool = 0; pool < pools.size(); ++pool) {
    json[std::string(pool_names[pool])] = pool_json(pools[pool]);
  }
  return json;
}

Json json_of(const DeviceSnapshot& device, Reason reason) {
  const DeviceUsage& usage = device.usage;
  const size_t live_at_exit = reason == Reason::exit ? usage.bytes_in_use.now : 0;
  return {{"ordinal", device.identity.ordinal},
          {"name", device.identity.name},
          {"uuid", device.identity.uuid},
          {"pci_bus_id", device.identity.pci_bus_id},
          {"spill_tier", device.spill_tier},
          {"bytes_total", usage.bytes_total},
          {"bytes_free", usage.bytes_free},
          {"bytes_outside", usage.bytes_outside},
          {"bytes_native", usage.bytes_native},
          {"bytes_headroom", usage.bytes_headroom},
          {"requests", usage.requests},
          {"refusals", usage.refusals},
          {"driver_allocs", usage.driver_allocs},
          {"bytes_in_use", usage.bytes_in_use.now},
          {"bytes_in_use_peak", usage.bytes_in_use.peak},
          {"bytes_reserved", usage.bytes_reserved.now},
          {"bytes_reserved_peak", usage.bytes_reserved.peak},
          {"bytes_idle", usage.bytes_idle},
          {"bytes_spilled", usage.bytes_spilled.now},
          {"bytes_spilled_peak", usage.bytes_spilled.peak},
          {"bytes_leaked", usage.bytes_leaked + live_at_exit},
          {"largest_free_block", usage.largest_free_block},
          {"pools", json_of(usage.pools)}};
}

Json json_of(const StreamUsage& stream, int device) {
  return {{"kind", stream.is_cuda_stream() ? "cuda" : "thread"},
          {"id", stream.id},
          {"name", stream.name},
          {"device", device},
          {"requests", stream.requests},
          {"bytes_in_use", stream.bytes_in_use.now},
          {"bytes_in_use_peak", stream.bytes_in_use.peak},
          {"pools", json_of(stream.pools)}};
}

Json json_of(const Event& event) {
  return {{"seconds", event.seconds},
          {"kind", event.kind},
          {"device", event.device},
          {"bytes", event.bytes},
          {"message", event.message}};
}

/// The run comes before the command, which may be long: see `is_report_of_run`.
Json json_of(const Process& process, double seconds) {
  return {{"pid", process.pid},         {"host", process.host},
          {"run", process.run},         {"rank", process.rank ? Json(*process.rank) : Json()},
          {"command", process.command}, {"seconds", seconds}};
}

}  // namespace

std::string to_json(const Snapshot& snapshot) {
  Json report{{"format", report_format},
              {"reason", reason_names.at(static_cast<size_t>(snapshot.reason))},
              {"process", json_of(snapshot.process, snapshot.seconds)},
              {"settings", Json::object()}};
  for (const char* list : {"devices", "streams", "sites", "timeline", "events"}) {
    report[list] = Json::array();
  }
  for (const auto& [name, value] : snapshot.settings) report["settings"][name] = value;
  for (const DeviceSnapshot& device : snapshot.devices) {
    report["devices"].push_back(json_of(device, snapshot.reason));
    for (const StreamUsage& stream : device.usage.streams) {
      report["streams"].push_back(json_of(stream, device.identity.ordinal));
    }
  }
  for (const Event& event : snapshot.events) report["events"].push_back(json_of(event));
  return text_of(report) + '\n';
}

bool is_report_of_run(std::string_view text, const std::string& run) {
  return text.find("\"run\": " + text_of(run)) != std::string_view::npos;
}

}  // namespace spillway
