// How much the host can take.
#include <sys/mman.h>

#include <boost/test/unit_test.hpp>
#include <cstring>

#include "interpose/host/budget.h"
#include "tests/unit/scratch_folder.h"

using namespace spillway;

namespace {

struct Host : test::ScratchFolder {
  Host() {
    put("/proc/meminfo", "MemTotal:  104857600 kB\nMemFree: 1 kB\nMemAvailable:  83886080 kB\n");
  }
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(host, Host)

BOOST_AUTO_TEST_CASE(a_gpus_numa_node_is_not_host_memory) {
  BOOST_TEST(HostMemory::read(root).total == 100 * GiB);
  put("/sys/devices/system/node/has_memory", "0-1,4\n");
  for (const std::string node : {"0", "1", "4"}) {
    put("/sys/devices/system/node/node" + node + "/cpulist", node == "0" ? "0-71\n" : "\n");
    put("/sys/devices/system/node/node" + node + "/meminfo",
        "Node 9 MemTotal:  20971520 kB\nNode 9 MemFree:  10485760 kB\n");
  }
  BOOST_TEST(HostMemory::read(root).total == 60 * GiB);
  BOOST_TEST(HostMemory::read(root).available == 60 * GiB);
}

BOOST_AUTO_TEST_CASE(a_limit_on_any_ancestor_cgroup_applies) {
  put("/proc/self/cgroup", "0::/slurm/job_1/step_0\n");
  put("/sys/fs/cgroup/slurm/job_1/step_0/memory.max", "max\n");
  put("/sys/fs/cgroup/slurm/job_1/memory.max", "8000\n");
  put("/sys/fs/cgroup/slurm/job_1/memory.current", "7000\n");
  put("/sys/fs/cgroup/slurm/job_1/memory.stat", "anon 5\ninactive_file 1500\nactive_file 500\n");
  BOOST_TEST(HostMemory::read(root).total == 8000U);
  BOOST_TEST(HostMemory::read(root).available == 3000U);
}

BOOST_AUTO_TEST_CASE(a_containers_version_1_cgroup_applies) {
  put("/proc/self/cgroup", "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n");
  put("/sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n");
  put("/sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n");
  BOOST_TEST(HostMemory::read(root).total == 8000U);
  BOOST_TEST(HostMemory::read(root).available == 7000U);
}

BOOST_AUTO_TEST_CASE(ranks_share_a_percentage_limit) {
  HostBudget budget({.percent = 50}, 5, [&] { return HostMemory::read(root); });
  std::string why_not;
  BOOST_TEST(budget.reserve(10 * GiB, why_not));
  BOOST_TEST(!budget.reserve(1, why_not));
  BOOST_TEST(why_not.ends_with("SPILLWAY_SPILL_LIMIT, which is 10.0 GiB"));
  budget.cancel(GiB);
  BOOST_TEST(budget.reserve(GiB, why_not));
}

BOOST_AUTO_TEST_CASE(untouched_spills_count_against_what_is_available) {
  HostMemory memory{.total = 100 * MiB, .available = 25 * MiB};
  HostBudget budget({.bytes = unlimited}, 1, [&] { return memory; });
  void* spilled =
      mmap(nullptr, 16 * MiB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::string why_not;
  BOOST_TEST(budget.reserve(16 * MiB, why_not));
  budget.placed({reinterpret_cast<Address>(spilled), 16 * MiB, 16 * MiB});
  BOOST_TEST(!budget.reserve(6 * MiB, why_not));
  BOOST_TEST(why_not.find("under 5%") != std::string::npos);

  std::memset(spilled, 1, 16 * MiB);  // Touched pages are in the kernel's figure, and count once.
  memory.available -= 16 * MiB;
  BOOST_TEST(!budget.reserve(6 * MiB, why_not));
  BOOST_TEST(budget.reserve(4 * MiB, why_not));
  munmap(spilled, 16 * MiB);
}

BOOST_AUTO_TEST_SUITE_END()
