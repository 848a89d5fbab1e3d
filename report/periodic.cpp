#include "report/periodic.h"

#include "report/thread.h"

namespace spillway {
namespace {

std::chrono::milliseconds between_reports;

void* write_reports(void* reporter) {
  pthread_setname_np(pthread_self(), "spillway-timer");
  for (;;) {
    std::this_thread::sleep_for(between_reports);
    static_cast<Reporter*>(reporter)->write(Reason::interval);
  }
}

}  // namespace

void report_periodically(std::chrono::milliseconds interval, Reporter& reporter) {
  between_reports = interval;
  start_thread_or_warn(write_reports, &reporter, "no reports at SPILLWAY_INTERVAL");
}

}  // namespace spillway
