// Runs random programs on two devices, and prints what they saw.
// usage: differential turns|company SEED CALLS [may-spill] [may-lose] [may-defer] [never-exports]
//                     [child-may-hang]
//
// With `turns`, three threads take turns at the steps of one program. With `company`, each runs a
// program of its own, all at once.
#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <string_view>
#include <thread>

#include "tests/differential/program.h"

namespace {

constexpr size_t threads = 3;

template <class Work>
void in_each_thread(Work work) {
  std::vector<std::jthread> running;
  running.reserve(threads);
  for (size_t thread = 0; thread < threads; ++thread) running.emplace_back(work, thread);
}

std::string take_turns(std::uint64_t seed, size_t calls, Manners manners) {
  Importer importer;
  Program program(seed, manners, importer);
  std::mt19937_64 random(~seed);
  std::mutex mutex;
  std::condition_variable changed;
  size_t turn = 0;
  in_each_thread([&](size_t thread) {
    std::unique_lock locked(mutex);
    const auto done = [&] { return program.transcript().calls() >= calls; };
    while (changed.wait(locked, [&] { return turn == thread || done(); }), !done()) {
      program.step();
      if (random() % 8 == 0) turn = random() % threads;
      changed.notify_all();
    }
  });
  return program.transcript().text();
}

std::string keep_company(std::uint64_t seed, size_t calls, Manners manners) {
  // Queued work refers to a program, so all of them outlast every thread.
  Importer importer;
  std::deque<Program> programs;
  manners.in_company = true;
  for (size_t thread = 0; thread < threads; ++thread) {
    programs.emplace_back(seed * threads + thread, manners, importer);
  }
  in_each_thread([&](size_t thread) {
    while (programs[thread].transcript().calls() <= calls / threads) programs[thread].step();
  });
  std::string text;
  for (const Program& program : programs) text += program.transcript().text();
  return text;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 4) return 2;
  const auto run = std::string_view(argv[1]) == "turns" ? take_turns : keep_company;
  const std::set<std::string_view> allowed(argv + 4, argv + argc);
  const Manners manners{.may_spill = allowed.contains("may-spill"),
                        .may_lose_blocks = allowed.contains("may-lose"),
                        .may_defer = allowed.contains("may-defer"),
                        .never_exports = allowed.contains("never-exports"),
                        .child_may_hang = allowed.contains("child-may-hang")};
  std::puts(run(std::stoull(argv[2]), std::stoull(argv[3]), manners).c_str());
}
