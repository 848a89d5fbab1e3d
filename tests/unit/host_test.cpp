// How much the host can take.
#include <sys/mman.h>

#include <boost/test/unit_test.hpp>
#include <cstring>
#include <list>
#include <thread>

#include "interpose/spill/host_budget.h"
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
  BOOST_TEST(HostMemory::read(root).total == 100 * GiB);  // No GPU here is coherent.

  put("/proc/driver/nvidia/gpus/0009:01:00.0/numa_status", "Node:      1\nStatus:    online\n");
  BOOST_TEST(HostMemory::read(root).total == 60 * GiB);
  BOOST_TEST(HostMemory::read(root).available == 60 * GiB);

  put("/sys/bus/dax/devices/dax0.0/target_node", "4\n");  // CXL memory
  BOOST_TEST(HostMemory::read(root).total == 80 * GiB);
  BOOST_TEST(HostMemory::read(root).available == 70 * GiB);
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

BOOST_AUTO_TEST_CASE(a_cgroups_caches_are_available_and_its_shared_memory_is_not) {
  put("/proc/self/cgroup", "0::/\n");
  put("/sys/fs/cgroup/memory.max", "9000\n");
  put("/sys/fs/cgroup/memory.high", "8000\n");
  put("/sys/fs/cgroup/memory.current", "7000\n");
  put("/sys/fs/cgroup/memory.stat",
      "file 4000\nshmem 3000\ninactive_file 600\nactive_file 400\nslab_reclaimable 200\n"
      "slab_unreclaimable 900\n");
  BOOST_TEST(HostMemory::read(root).total == 8000U);
  BOOST_TEST(HostMemory::read(root).available == 2200U);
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
  budget.placed({reinterpret_cast<Address>(spilled), 16 * MiB});
  BOOST_TEST(!budget.reserve(6 * MiB, why_not));
  BOOST_TEST(why_not.find("less than 5%") != std::string::npos);

  // Reading maps the zero page, which takes no memory yet.
  BOOST_TEST(std::memchr(spilled, 1, 16 * MiB) == nullptr);
  BOOST_TEST(!budget.reserve(6 * MiB, why_not));

  std::memset(spilled, 1, 16 * MiB);  // Touched pages are in the kernel's figure, and count once.
  memory.available -= 16 * MiB;
  BOOST_TEST(!budget.reserve(6 * MiB, why_not));
  BOOST_TEST(budget.reserve(4 * MiB, why_not));
  munmap(spilled, 16 * MiB);
}

BOOST_AUTO_TEST_CASE(ranks_that_spill_at_the_same_moment_get_no_memory_twice) {
  const auto read = [&] { return HostMemory::read(root); };
  std::list<HostBudget> ranks;
  std::atomic<int> served{0};
  for (int rank = 0; rank < 8; ++rank) ranks.emplace_back(Size{.bytes = unlimited}, 1, read);
  {
    std::vector<std::jthread> threads;
    for (HostBudget& rank : ranks) {
      threads.emplace_back([&] {
        std::string why_not;
        served += rank.reserve(20 * GiB, why_not) ? 1 : 0;
      });
    }
  }
  BOOST_TEST(served == 3);  // 80 GiB are available, and 5 must stay so.

  ranks.clear();  // As when their processes end.
  std::string why_not;
  BOOST_TEST(HostBudget({.bytes = unlimited}, 1, read).reserve(75 * GiB, why_not));
}

BOOST_AUTO_TEST_CASE(a_claim_ends_once_its_pages_are_touched_or_pinned) {
  HostBudget budget({.bytes = unlimited}, 1, [&] { return HostMemory::read(root); });
  HostClaims seen_by_another(root + "/proc/meminfo");
  void* spilled =
      mmap(nullptr, 8 * MiB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::string why_not;
  BOOST_TEST(budget.reserve(24 * MiB, why_not));
  budget.placed({reinterpret_cast<Address>(spilled), 8 * MiB});
  BOOST_TEST(seen_by_another.of_others() == 24 * MiB);
  budget.placed({2 * MiB, 16 * MiB}, HostBudget::Backing::populated);
  BOOST_TEST(seen_by_another.of_others() == 8 * MiB);
  std::memset(spilled, 1, 8 * MiB);
  budget.refresh();
  BOOST_TEST(seen_by_another.of_others() == 0U);
  munmap(spilled, 8 * MiB);
}

BOOST_AUTO_TEST_CASE(another_cgroups_claim_counts_only_against_the_machine) {
  for (const std::string job : {"a", "b"}) {
    put("/sys/fs/cgroup/" + job + "/memory.max", std::to_string(30 * GiB));
  }
  put("/proc/self/cgroup", "0::/a\n");
  const HostMemory in_a = HostMemory::read(root);
  put("/proc/self/cgroup", "0::/b\n");
  const HostMemory in_b = HostMemory::read(root);
  HostBudget first({.bytes = unlimited}, 1, [&] { return HostMemory(in_a); });
  HostBudget second({.bytes = unlimited}, 1, [&] { return HostMemory(in_b); });
  HostBudget third({.bytes = unlimited}, 1, [&] { return HostMemory(in_b); });
  std::string why_not;
  BOOST_TEST(first.reserve(20 * GiB, why_not));
  BOOST_TEST(second.reserve(20 * GiB, why_not));
  BOOST_TEST(!third.reserve(20 * GiB, why_not));
  BOOST_TEST(why_not.ends_with("counting the 20.0 GiB that other processes have spilled"));
}

BOOST_AUTO_TEST_SUITE_END()
