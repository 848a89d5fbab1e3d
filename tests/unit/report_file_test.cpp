#include "report/output/report_file.h"

#include <boost/test/unit_test.hpp>
#include <system_error>

#include "report/base/files.h"
#include "report/base/text.h"
#include "report/output/report_path.h"
#include "report/output/snapshot.h"
#include "tests/unit/scratch_folder.h"

using namespace spillway;
using Names = std::set<std::string>;

namespace {

struct Reports : test::ScratchFolder {
  /// A process that starts now.
  Process start(int pid, const std::string& run) const {
    return {.pid = pid,
            .host = "node7",
            .run = run,
            .folder = root,
            .started = std::chrono::system_clock::now()};
  }

  std::string write(const Process& process, unsigned number = 0) const {
    return write_report_file(root + "/r.json", number, to_json({.process = process}), process);
  }
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(report_files, Reports)

BOOST_AUTO_TEST_CASE(patterns_become_absolute_paths) {
  Process process = start(42, "run");
  BOOST_TEST(report_path("/x/%j/%h-%p-%r-%%", process) == "/x/0/node7-42-0-%");
  process.rank = 3;
  process.job = "991";
  BOOST_TEST(report_path("%j/%r.json", process) == root + "/991/3.json");
  BOOST_TEST(report_path("new/", process) == root + "/new/spillway-node7-42.json");
  BOOST_TEST(report_path(root, process) == root + "/spillway-node7-42.json");
  BOOST_CHECK(!expand_pattern("50%", process) && !expand_pattern("%x", process));
}

BOOST_AUTO_TEST_CASE(numbers_go_before_the_extension) {
  BOOST_TEST(before_extension("/a.b/r.x.json", ".1") == "/a.b/r.x.1.json");
  BOOST_TEST(before_extension("/a.b/report", ".1") == "/a.b/report.1");
  BOOST_TEST(before_extension("/a/.hidden", ".1") == "/a/.hidden.1");
}

BOOST_AUTO_TEST_CASE(an_earlier_runs_report_is_replaced) {
  write(start(1, "first"));
  write(start(2, "second"));
  BOOST_CHECK(names() == Names{"r.json"});
  BOOST_TEST(is_report_of_run(read_file(root + "/r.json"), "second"));
}

BOOST_AUTO_TEST_CASE(processes_that_overlap_or_share_a_run_each_keep_their_report) {
  const Process overlapping = start(2, "other");
  const Process same_pid_elsewhere = start(2, "third");
  write(start(1, "run"));
  write(overlapping);
  write(same_pid_elsewhere);
  write(start(3, "run"));
  write(start(3, "run"), 4);
  BOOST_CHECK(names() == (Names{"r.json", "r-2.json", "r-2-2.json", "r-3.json", "r.4.json"}));
}

BOOST_AUTO_TEST_CASE(a_link_is_followed_and_not_replaced) {
  put("/elsewhere/target.json", "old");
  std::filesystem::create_symlink("elsewhere/target.json", root + "/r.json");
  write(start(1, "run"));
  BOOST_TEST(std::filesystem::is_symlink(root + "/r.json"));
  BOOST_TEST(is_report_of_run(read_file(root + "/elsewhere/target.json"), "run"));
}

BOOST_AUTO_TEST_CASE(a_path_that_cannot_be_written_is_an_error_and_leaves_nothing) {
  put("/file", "");
  BOOST_CHECK_THROW(write_report_file(root + "/file/r.json", 0, "{}", start(1, "run")),
                    std::system_error);
  BOOST_CHECK(names() == Names{"file"});
}

BOOST_AUTO_TEST_CASE(sizes_read_well) {
  BOOST_TEST(readable_size(1023) == "1023 B");
  BOOST_TEST(readable_size(1024) == "1.0 KiB");
  BOOST_TEST(readable_size(1536 * MiB) == "1.5 GiB");
  BOOST_TEST(readable_size(unlimited) == "16.0 EiB");
}

BOOST_AUTO_TEST_SUITE_END()
