#include "interpose/host/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "report/files.h"
#include "report/text.h"

namespace spillway {
namespace {

/// The number after `label`, where that starts a line or follows a space. 0 if there is none.
size_t figure(std::string_view text, std::string_view label) {
  for (size_t at = text.find(label); at != std::string_view::npos; at = text.find(label, at + 1)) {
    if (at == 0 || text[at - 1] == '\n' || text[at - 1] == ' ') {
      return leading_number(trimmed(text.substr(at + label.size()))).value_or(0);
    }
  }
  return 0;
}

/// On coherent systems a GPU's memory is a NUMA node without CPUs, and /proc/meminfo counts it.
void leave_out_gpu_nodes(HostMemory& host, const std::string& root) {
  const std::string nodes = root + "/sys/devices/system/node/";
  const std::string with_memory = read_file(nodes + "has_memory");  // such as "0-1,4"
  for (const std::string_view range : split(trimmed(with_memory), ',')) {
    const size_t last = leading_number(range.substr(range.find('-') + 1)).value_or(0);
    for (size_t node = leading_number(range).value_or(0); node <= last; ++node) {
      const std::string folder = nodes + "node" + std::to_string(node);
      if (read_file(folder + "/cpulist") != "\n") continue;
      const std::string meminfo = read_file(folder + "/meminfo");
      host.total = left_after(host.total, figure(meminfo, "MemTotal:") * KiB);
      host.available = left_after(host.available, figure(meminfo, "MemFree:") * KiB);
    }
  }
}

struct CgroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* active_cache;
  const char* inactive_cache;
};

constexpr CgroupFiles cgroup_v1{"/sys/fs/cgroup/memory", "/memory.limit_in_bytes",
                                "/memory.usage_in_bytes", "total_active_file ",
                                "total_inactive_file "};
constexpr CgroupFiles cgroup_v2{"/sys/fs/cgroup", "/memory.max", "/memory.current", "active_file ",
                                "inactive_file "};

/// Any ancestor of the group may hold the limit. The file cache counts as available.
void apply_cgroup(HostMemory& host, const std::string& root, const CgroupFiles& files,
                  std::string_view group) {
  for (;; group = group.substr(0, group.rfind('/'))) {
    const std::string folder = root + files.mount + std::string(group);
    if (const auto limit = leading_number(read_file(folder + files.limit))) {
      const std::string stat = read_file(folder + "/memory.stat");
      const size_t used =
          left_after(leading_number(read_file(folder + files.usage)).value_or(0),
                     figure(stat, files.active_cache) + figure(stat, files.inactive_cache));
      host.total = std::min(host.total, *limit);
      host.available = std::min(host.available, left_after(*limit, used));
    }
    if (!group.starts_with('/')) return;
  }
}

void apply_cgroups(HostMemory& host, const std::string& root) {
  const std::string groups = read_file(root + "/proc/self/cgroup");
  for (const std::string_view line : split(groups, '\n')) {  // id:controllers:path
    const auto fields = split(line, ':');
    if (fields.size() < 3) continue;
    const std::string_view group = line.substr(fields[0].size() + fields[1].size() + 2);
    if (fields[1].empty()) {
      apply_cgroup(host, root, cgroup_v2, group);
    } else if (std::ranges::count(split(fields[1], ','), "memory") > 0) {
      apply_cgroup(host, root, cgroup_v1, group);
    }
  }
}

size_t host_page_size() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

}  // namespace

HostMemory HostMemory::read(const std::string& root) {
  const std::string meminfo = read_file(root + "/proc/meminfo");
  HostMemory host{figure(meminfo, "MemTotal:") * KiB, figure(meminfo, "MemAvailable:") * KiB};
  if (host.total == 0) {  // /proc isn't mounted
    host = {static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * host_page_size(),
            static_cast<size_t>(sysconf(_SC_AVPHYS_PAGES)) * host_page_size()};
  }
  leave_out_gpu_nodes(host, root);
  apply_cgroups(host, root);
  return host;
}

size_t untouched_bytes(Address base, size_t size) {
  const size_t page_size = host_page_size();
  std::array<unsigned char, 4096> resident{};
  size_t untouched = 0;
  for (size_t done = 0; done < size; done += resident.size() * page_size) {
    const size_t pages = std::min(resident.size(), (size - done) / page_size);
    if (mincore(reinterpret_cast<void*>(base + done), pages * page_size, resident.data()) != 0) {
      resident.fill(0);
    }
    for (size_t page = 0; page < pages; ++page) {
      if ((resident[page] & 1U) == 0) untouched += page_size;
    }
  }
  return untouched;
}

}  // namespace spillway
