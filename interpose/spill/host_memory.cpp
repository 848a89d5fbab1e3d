#include "interpose/spill/host_memory.h"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <memory>
#include <span>

#include "report/base/text.h"

namespace spillway {
namespace {

/// Returns the number after `label`, or 0 if there is none. The label must start a line or follow a
/// space, so that "active_file" doesn't match "inactive_file".
size_t number_after(std::string_view text, std::string_view label) {
  for (size_t at = text.find(label); at != std::string_view::npos; at = text.find(label, at + 1)) {
    if (at == 0 || text[at - 1] == '\n' || text[at - 1] == ' ') {
      return leading_number(trimmed(text.substr(at + label.size()))).value_or(0);
    }
  }
  return 0;
}

/// Returns the contents of every file that matches `folder/*/name`. It avoids `glob`, which needs
/// kilobytes of stack, because the program's thread may have very little.
std::vector<std::string> read_files(const std::string& folder, const char* name) {
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder.c_str()), closedir);
  std::vector<std::string> contents;
  while (const dirent* entry = listing != nullptr ? readdir(listing.get()) : nullptr) {
    const std::string path = folder + '/' + entry->d_name + '/' + name;
    if (entry->d_name[0] != '.' && access(path.c_str(), F_OK) == 0)
      contents.push_back(read_file(path));
  }
  return contents;
}

/// Reads a list of NUMA nodes as the kernel writes it, such as "0-1,4".
std::vector<int> nodes_in(std::string_view list) {
  constexpr std::uint64_t highest_node = 1023;  // Linux allows no more.
  std::vector<int> nodes;
  for (const std::string_view range : split(trimmed(list), ',')) {
    const auto first = leading_number(range);
    const auto last = leading_number(range.substr(range.find('-') + 1));
    if (!first || !last) break;
    for (auto node = *first; node <= std::min(*last, highest_node); ++node) {
      nodes.push_back(static_cast<int>(node));
    }
  }
  return nodes;
}

bool includes(const std::vector<int>& nodes, int node) {
  return std::ranges::find(nodes, node) != nodes.end();
}

/// `state` names one of the kernel's lists, such as "online".
std::vector<int> nodes_that_are(const std::string& root, const char* state) {
  return nodes_in(read_file(root + "/sys/devices/system/node/" + state));
}

std::string read_node_file(const std::string& root, int node, const char* name) {
  return read_file(root + "/sys/devices/system/node/node" + std::to_string(node) + '/' + name);
}

/// Returns the NUMA nodes that are GPU memory. On cache-coherent systems such as Grace Hopper, a
/// GPU's memory appears as nodes without CPUs, and only there does NVIDIA's kernel module have a
/// `numa_status` file. CXL memory has no CPUs either but is host memory, and is recognized as the
/// target node of a DAX device.
std::vector<int> gpu_nodes(const std::string& root) {
  if (read_files(root + "/proc/driver/nvidia/gpus", "numa_status").empty()) return {};
  const std::vector<std::string> dax_nodes =
      read_files(root + "/sys/bus/dax/devices", "target_node");
  std::vector<int> nodes = nodes_that_are(root, "has_memory");
  std::erase_if(nodes, [&](int node) {
    return read_node_file(root, node, "cpulist") != "\n" ||
           std::ranges::count(dax_nodes, std::to_string(node) + '\n') > 0;
  });
  return nodes;
}

/// /proc/meminfo counts a coherent GPU's memory as the host's.
void leave_out_gpu_nodes(HostMemory& host, const std::string& root) {
  for (const int node : gpu_nodes(root)) {
    const std::string meminfo = read_node_file(root, node, "meminfo");
    host.total = saturating_sub(host.total, number_after(meminfo, "MemTotal:") * KiB);
    host.available = saturating_sub(host.available, number_after(meminfo, "MemFree:") * KiB);
  }
}

/// The nodes of the process's cpuset. Empty if the kernel has no cpusets.
std::vector<int> nodes_of_cpuset(const std::string& root) {
  constexpr std::string_view label = "Mems_allowed_list:";
  const std::string status = read_file(root + "/proc/self/status");
  for (const std::string_view line : split(status, '\n')) {
    if (line.starts_with(label)) return nodes_in(line.substr(label.size()));
  }
  return {};
}

/// The nodes that `numactl --membind` has bound the process to. Empty if it isn't bound.
std::vector<int> nodes_of_binding(const std::string& root) {
  // A line starts with a mapping's address and its policy, such as "bind=static:0-1". The first
  // line is enough, and the kernel walks the page tables for each line that is read.
  const std::string maps = read_file(root + "/proc/self/numa_maps", 256);
  const auto words = split(std::string_view(maps).substr(0, maps.find('\n')), ' ');
  if (words.size() < 2 || !words[1].starts_with("bind")) return {};
  return nodes_in(words[1].substr(words[1].find(':') + 1));
}

/// A node's `distance` file has one number for each node that is online. Nodes at an unknown
/// distance come last, and those at an equal distance keep their order.
void sort_by_distance(std::vector<int>& nodes, int from, const std::string& root) {
  const std::vector<int> online = nodes_that_are(root, "online");
  const std::string row = read_node_file(root, from, "distance");
  const auto distances = split(trimmed(row), ' ');
  std::ranges::stable_sort(nodes, {}, [&](int node) -> std::uint64_t {
    if (node == from) return 0;
    const auto place = static_cast<size_t>(std::ranges::find(online, node) - online.begin());
    return place < distances.size() ? leading_number(distances[place]).value_or(unlimited)
                                    : unlimited;
  });
}

struct CgroupFiles {
  const char* mount;
  std::array<const char*, 2> limits;
  const char* usage;
  std::array<const char*, 3> reclaimable;  ///< Lines of memory.stat.
};

// The `active_file` and `inactive_file` lines count the page cache, but not tmpfs or shared memory,
// which the kernel can't drop. memory.high counts as a limit because a process above it, though not
// killed, is throttled for as long as nothing can be reclaimed.
constexpr CgroupFiles cgroup_v1{"/sys/fs/cgroup/memory",
                                {"/memory.limit_in_bytes"},
                                "/memory.usage_in_bytes",
                                {"total_active_file ", "total_inactive_file "}};
constexpr CgroupFiles cgroup_v2{"/sys/fs/cgroup",
                                {"/memory.max", "/memory.high"},
                                "/memory.current",
                                {"active_file ", "inactive_file ", "slab_reclaimable "}};

/// Reads a file, and marks `host` as incomplete if that failed for lack of a file descriptor.
std::string read_figures(HostMemory& host, const std::string& path) {
  errno = 0;
  std::string text = read_file(path);
  host.is_incomplete |= text.empty() && lacks_descriptors(errno);
  return text;
}

size_t unreclaimable_in(HostMemory& host, const std::string& folder, const CgroupFiles& files) {
  const std::string stat = read_figures(host, folder + "/memory.stat");
  size_t used = leading_number(read_figures(host, folder + files.usage)).value_or(0);
  for (const char* line : files.reclaimable) {
    if (line != nullptr) used = saturating_sub(used, number_after(stat, line));
  }
  return used;
}

/// Adds the limits of `group` and of all its ancestors to `host`. A huge value is skipped, as that
/// is how cgroup v1 writes "no limit".
void apply_cgroup(HostMemory& host, const std::string& root, const CgroupFiles& files,
                  std::string_view group) {
  for (;; group = group.substr(0, group.rfind('/'))) {
    const std::string folder = root + files.mount + std::string(group);
    for (const char* file : files.limits) {
      const auto limit =
          file != nullptr ? leading_number(read_figures(host, folder + file)) : std::nullopt;
      if (!limit || *limit > size_t{1} << 60) continue;
      host.limits.push_back(
          {folder + file, saturating_sub(*limit, unreclaimable_in(host, folder, files))});
      host.total = std::min(host.total, *limit);
      host.available = std::min(host.available, host.limits.back().available);
    }
    if (!group.starts_with('/')) return;
  }
}

void apply_cgroups(HostMemory& host, const std::string& root) {
  const std::string groups = read_figures(host, root + "/proc/self/cgroup");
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
  HostMemory host;
  const std::string meminfo = read_figures(host, root + "/proc/meminfo");
  host.total = number_after(meminfo, "MemTotal:") * KiB;
  host.available = number_after(meminfo, "MemAvailable:") * KiB;
  if (host.total == 0) {  // /proc isn't mounted
    host.total = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * host_page_size();
    host.available = static_cast<size_t>(sysconf(_SC_AVPHYS_PAGES)) * host_page_size();
  }
  leave_out_gpu_nodes(host, root);
  host.limits.push_back({root + "/proc/meminfo", host.available});
  apply_cgroups(host, root);
  return host;
}

std::vector<int> usable_host_nodes(int nearest, const std::string& root) {
  std::vector<int> nodes = nodes_that_are(root, "has_memory");
  if (nodes.empty()) return {nearest};  // The kernel has no NUMA, or /sys isn't mounted.
  const std::vector<int> of_gpus = gpu_nodes(root);
  std::erase_if(nodes, [&](int node) { return includes(of_gpus, node); });
  for (const std::vector<int>& allowed : {nodes_of_cpuset(root), nodes_of_binding(root)}) {
    if (!allowed.empty()) std::erase_if(nodes, [&](int node) { return !includes(allowed, node); });
  }
  sort_by_distance(nodes, nearest, root);
  return nodes;
}

PageTables::PageTables() : file_(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC)) {}

/// A page counts as touched only if it is both present and exclusively mapped. A page that has only
/// been read is present too, but maps the zero page that all processes share.
size_t PageTables::untouched_bytes(Address base, size_t size) const noexcept {
  constexpr std::uint64_t present_and_exclusive = std::uint64_t{1} << 63 | std::uint64_t{1} << 56;
  const size_t page_size = host_page_size();
  std::array<std::uint64_t, 128> entries{};
  size_t untouched = size;
  for (size_t page = base / page_size; page < (base + size) / page_size; page += entries.size()) {
    const size_t count = std::min(entries.size(), (base + size) / page_size - page);
    const auto offset = static_cast<off_t>(page * sizeof entries[0]);
    if (pread(file_.get(), entries.data(), count * sizeof entries[0], offset) <= 0) break;
    for (const std::uint64_t entry : std::span(entries).first(count)) {
      if ((entry & present_and_exclusive) == present_and_exclusive) untouched -= page_size;
    }
  }
  return untouched;
}

}  // namespace spillway
