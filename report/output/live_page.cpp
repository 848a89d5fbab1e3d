#include "report/output/live_page.h"

#include <dirent.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <nlohmann/json.hpp>

#include "report/base/files.h"
#include "report/base/log.h"
#include "report/base/report_thread.h"
#include "report/base/text.h"

namespace spillway {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::uint32_t page_version = 1;
constexpr size_t updates_a_second = 4;
constexpr size_t seconds_of_history = 30;
constexpr size_t longest_command = 1000;

/// The layout that readers expect. The kernel backs only the part of `text` that has been written.
struct Page {
  std::array<char, 8> magic;
  std::uint32_t version;
  std::uint32_t length;

  /// A sequence lock: the value is odd while `length` and `text` are being changed.
  std::atomic<std::uint64_t> sequence;
  std::array<char, 256 * KiB> text;
};

constinit OwnDescriptor descriptor;

/// Creates and maps the page, or returns null. Updates go through the mapping and not through the
/// descriptor, so they can't damage a file that the program later opens under the same number.
Page* map_page() {
  const FileDescriptor file(memfd_create("spillway-live", MFD_CLOEXEC));
  rlimit most_bytes{};
  // `ftruncate` beyond the limit on file sizes would raise SIGXFSZ.
  getrlimit(RLIMIT_FSIZE, &most_bytes);
  if (!file.is_open() || most_bytes.rlim_cur < sizeof(Page) || fchmod(file.get(), S_IRUSR) != 0 ||
      ftruncate(file.get(), sizeof(Page)) != 0) {
    return nullptr;
  }
  void* memory = mmap(nullptr, sizeof(Page), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) return nullptr;
  madvise(memory, sizeof(Page), MADV_DONTFORK);
  auto* page = static_cast<Page*>(memory);
  std::string_view("spillway").copy(page->magic.data(), page->magic.size());
  page->version = page_version;
  descriptor = OwnDescriptor::copy_of(file);
  return page;
}

void write(Page& page, std::string_view text) {
  ++page.sequence;
  page.length = static_cast<std::uint32_t>(text.copy(page.text.data(), page.text.size()));
  ++page.sequence;
}

/// One device's recent figures, for the history graph and the request rate.
class History {
 public:
  void add(double seconds, const DeviceUsage& usage) {
    if (updates_++ % updates_a_second == 0) in_use_.push_back(0);
    in_use_.back() = std::max(in_use_.back(), usage.bytes_in_use.now);
    if (in_use_.size() > seconds_of_history) in_use_.pop_front();
    requests_.emplace_back(seconds, usage.requests);
    if (requests_.size() > updates_a_second + 1) requests_.pop_front();
  }

  const std::deque<size_t>& in_use() const noexcept { return in_use_; }

  double requests_per_second() const noexcept {
    const double seconds = requests_.back().first - requests_.front().first;
    const auto made = static_cast<double>(requests_.back().second - requests_.front().second);
    return seconds > 0 ? made / seconds : 0;
  }

 private:
  size_t updates_ = 0;
  std::deque<size_t> in_use_;  ///< The highest bytes in use that was seen in each second.

  /// The time and the request count at each update of the last second.
  std::deque<std::pair<double, std::uint64_t>> requests_;
};

Json json_of(const DeviceSnapshot& device, const History& history) {
  const DeviceUsage& usage = device.usage;
  Json json{{"ordinal", device.identity.ordinal},
            {"name", device.identity.name},
            {"uuid", device.identity.uuid},
            {"bytes_total", usage.bytes_total},
            {"bytes_limit", std::min(device.bytes_limit, usage.bytes_total)},
            {"bytes_in_use", usage.bytes_in_use.now},
            {"bytes_in_use_peak", usage.bytes_in_use.peak},
            {"bytes_reserved", usage.bytes_reserved.now},
            {"bytes_spilled", usage.bytes_spilled.now},
            {"bytes_spilled_peak", usage.bytes_spilled.peak},
            {"requests", usage.requests},
            {"refusals", usage.refusals},
            {"requests_per_second", history.requests_per_second()},
            {"history", history.in_use()},
            {"bytes_on_device",
             usage.bytes_reserved.now + usage.bytes_native + usage.bytes_native_cached},
            {"bytes_yielded", usage.bytes_yielded.now},
            {"busy", usage.is_busy}};
  if (device.tensors_and_cache) {
    json["bytes_tensors"] = device.tensors_and_cache->first;
    json["bytes_tensor_cache"] = device.tensors_and_cache->second;
  }
  return json;
}

Json json_of(const Process& process) {
  std::vector<std::string> command;
  size_t room = longest_command;
  for (size_t at = 0; at < process.command.size() && room > 0; ++at) {
    room = saturating_sub(room, command.emplace_back(process.command[at], 0, room).size() + 1);
  }
  return {{"rank", process.rank ? Json(*process.rank) : Json()},
          {"job", process.job.substr(0, longest_command)},
          {"command", command}};
}

/// Returns the entries of a folder under /proc that are numbers, or none if it can't be read.
std::vector<int> numbers_in(const std::string& path) {
  std::vector<int> numbers;
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir(path.c_str()), closedir);
  while (const dirent* entry = folder ? readdir(folder.get()) : nullptr) {
    if (const auto number = whole_number(entry->d_name))
      numbers.push_back(static_cast<int>(*number));
  }
  return numbers;
}

/// Returns the JSON in another process's page. It is no object if the process has no page, or was
/// updating it.
Json page_of(int pid) {
  const std::string folder = "/proc/" + std::to_string(pid) + "/fd/";
  for (const int number : numbers_in(folder)) {
    const std::string path = folder + std::to_string(number);
    std::array<char, 64> target{};
    if (readlink(path.c_str(), target.data(), target.size() - 1) < 0 ||
        std::string_view(target.data()) != "/memfd:spillway-live (deleted)") {
      continue;
    }
    const std::string bytes = read_file(path, sizeof(Page));
    if (bytes.size() != sizeof(Page)) break;
    std::uint32_t length = 0;
    std::memcpy(&length, &bytes[offsetof(Page, length)], sizeof length);
    return Json::parse(std::string_view(bytes).substr(offsetof(Page, text), length), nullptr,
                       false);
  }
  return {};
}

}  // namespace

std::map<int, size_t> bytes_in_live_pages(const std::string& uuid) {
  std::map<int, size_t> bytes;
  for (const int pid : numbers_in("/proc")) {
    try {
      const Json page = pid != getpid() ? page_of(pid) : Json();
      if (!page.is_object()) continue;
      for (const Json& device : page.at("devices")) {
        if (device.at("uuid") != uuid) continue;
        // The pages of earlier releases have only the second figure.
        bytes[pid] = device.value("bytes_on_device", device.at("bytes_reserved").get<size_t>());
      }
    } catch (const Json::exception&) {
      // A page of another layout names no neighbour.
    }
  }
  return bytes;
}

void publish_live_page(const Process& process,
                       std::function<std::vector<DeviceSnapshot>()> devices) {
  Page* page = map_page();
  if (page == nullptr) return log(LogLevel::info, "`spillway top` can't see this process");
  const auto update = [page, &process, devices = std::move(devices), who = json_of(process),
                       histories = std::make_shared<std::map<int, History>>()] {
    try {
      Json json = who;
      json["seconds"] = process.seconds();
      json["devices"] = Json::array();
      for (const DeviceSnapshot& device : devices()) {
        History& history = (*histories)[device.identity.ordinal];
        history.add(process.seconds(), device.usage);
        json["devices"].push_back(json_of(device, history));
      }
      write(*page, json.dump(-1, ' ', true, Json::error_handler_t::replace));
    } catch (const std::exception&) {
      // The page keeps its last figures.
    }
  };
  report_thread::repeat(std::chrono::milliseconds(1000 / updates_a_second), update,
                        "`spillway top` will show no figures for this process");
}

void close_live_page() noexcept { descriptor.close(); }

}  // namespace spillway
