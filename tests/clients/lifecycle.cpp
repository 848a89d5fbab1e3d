// A process that forks, is replaced, takes signals or ends at an awkward moment. Its argument names
// the case. It exits with 0 if all went well.
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <map>
#include <string_view>
#include <thread>

#include "tests/clients/thin_runtime.h"

namespace {

const ThinRuntime& cuda() {
  static const auto* runtime = new ThinRuntime;
  return *runtime;
}

std::atomic<unsigned> rounds{0};

void churn() {
  for (const size_t size : {1000, 3 << 20, 40 << 20}) {
    CUdeviceptr pointer = 0;
    if (cuda().malloc(&pointer, size) == CUDA_SUCCESS) cuda().free(pointer);
  }
  ++rounds;
}

void start_churning_threads() {
  cuda();
  static std::atomic<int> started{0};
  for (int thread = 0; thread < 3; ++thread) {
    std::thread([] {
      const ThinRuntime context_is_current;
      ++started;
      for (;;) churn();
    }).detach();
  }
  while (started < 3 || rounds < 100) std::this_thread::yield();
}

bool succeeds_in_a_child(void (*work)()) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    work();
    std::exit(0);
  }
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

bool fork_while_threads_allocate() {
  start_churning_threads();
  for (int child = 0; child < 50; ++child) {
    if (!succeeds_in_a_child(churn)) return false;
  }
  return true;
}

bool exit_while_threads_allocate() {
  start_churning_threads();
  return true;
}

/// The signal lands anywhere in a loop of requests, and now and then inside the pool lock.
bool exit_from_a_signal_handler() {
  for (int child = 0; child < 60; ++child) {
    const bool exited = succeeds_in_a_child([] {
      churn();
      std::signal(SIGPROF,
                  [](int /*signal*/) { std::exit(0); });  // NOLINT(bugprone-signal-handler)
      const itimerval soon{.it_value = {.tv_usec = 100}};
      setitimer(ITIMER_PROF, &soon, nullptr);
      const auto query = cuda().find<decltype(cuPointerGetAttribute)>("cuPointerGetAttribute");
      for (CUdeviceptr pointer = 0; cuda().malloc(&pointer, 1000) == CUDA_SUCCESS;) {
        query(&pointer, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, pointer);
        cuda().free(pointer);
      }
      _exit(1);
    });
    if (!exited) return false;
  }
  return true;
}

CUdeviceptr late_block = 0;

/// Its handler is registered before the driver's own, and so runs after it.
bool free_after_the_drivers_teardown() {
  std::atexit([] {
    CUdeviceptr pointer = 0;
    std::printf("%d %d\n", cuda().free(late_block), cuda().malloc(&pointer, 1000));
  });
  churn();
  return cuda().malloc(&late_block, 1000) == CUDA_SUCCESS;
}

/// The C library flushes streams last of all, after the report at exit.
bool count_calls_after_the_teardown() {
  // A sweep in these three seconds would look at the free's event. See tests/support/controls.cpp.
  std::atexit(
      [] { reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT, "controls_advance"))(3000); });
  churn();
  CUdeviceptr pointer = 0;
  cuda().check(cuda().malloc(&pointer, 1000));
  cuda().check(cuda().find<decltype(cuMemFreeAsync)>("cuMemFreeAsync")(pointer, nullptr));
  const auto print_count = [](void* /*cookie*/, const char* /*text*/, size_t size) {
    const auto figure = cuda().exported<std::uint64_t(const char*, int)>("simcuda_figure");
    dprintf(STDOUT_FILENO, "%lu\n", figure("calls", 0));
    return static_cast<ssize_t>(size);
  };
  return std::fputc('.', fopencookie(nullptr, "w", {.write = print_count})) != EOF;
}

bool replace_the_process() {
  churn();
  execlp("grep", "grep", "-rsE", "^(Threads|SigBlk|SigIgn|flags)", "/proc/self/status",
         "/proc/self/fdinfo", nullptr);
  return false;
}

bool exceed_the_file_size_limit() {
  churn();
  const rlimit limit{100, 100};
  return setrlimit(RLIMIT_FSIZE, &limit) == 0;
}

bool spill_with_stderr_closed() {
  std::array<int, 2> ends{};
  CUdeviceptr pointer = 0;
  return pipe(ends.data()) == 0 && dup2(ends[1], STDERR_FILENO) >= 0 && close(ends[0]) == 0 &&
         cuda().malloc(&pointer, size_t{1100} << 20) == CUDA_SUCCESS;
}

std::atomic<int> handled{0};

void install_handler(int flags) {
  struct sigaction action {};
  action.sa_handler = [](int /*signal*/) { ++handled; };
  action.sa_flags = flags;
  sigaction(SIGUSR2, &action, nullptr);
}

/// Sends the signal again and again while this thread reads from a pipe.
bool read_is_interrupted() {
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) std::abort();
  std::atomic<bool> returned{false};
  const std::jthread sender([&, reader = pthread_self()] {
    for (int signal = 0; signal < 100 && !returned; ++signal) {
      pthread_kill(reader, SIGUSR2);
      usleep(2000);
    }
    if (write(ends[1], "x", 1) != 1) std::abort();
  });
  char byte = 0;
  const bool interrupted = read(ends[0], &byte, 1) < 0 && errno == EINTR;
  returned = true;
  return interrupted;
}

bool read_through_the_signal() {
  churn();
  return !read_is_interrupted();
}

bool handle_the_signal_from_before() {
  install_handler(0);
  churn();
  return read_is_interrupted() && handled > 0;
}

bool handle_the_signal_from_after() {
  churn();
  install_handler(SA_RESTART);
  return !read_is_interrupted() && handled > 0;
}

/// As the JVM does to suspend a thread.
bool signal_its_own_threads() {
  install_handler(SA_RESTART);
  churn();
  for (int sent = 0; sent < 50; ++sent) {
    pthread_kill(pthread_self(), SIGUSR2);
    usleep(1000);
  }
  struct sigaction shown {};
  sigaction(SIGUSR2, nullptr, &shown);
  return handled == 50 && (shown.sa_flags & SA_SIGINFO) == 0;
}

bool terminate_while_threads_allocate() {
  start_churning_threads();
  kill(getpid(), SIGTERM);
  for (;;) churn();
}

// NOLINTNEXTLINE(bugprone-bad-signal-to-kill-thread): it is meant to end the whole process.
void send_sigterm_to(pthread_t thread) { pthread_kill(thread, SIGTERM); }

/// By default the call would never return, and nothing after it would run.
bool terminate_while_asleep() {
  churn();
  std::thread([sleeper = pthread_self()] {
    usleep(20'000);
    send_sigterm_to(sleeper);
  }).detach();
  sleep(20);
  return write(STDOUT_FILENO, "woke", 4) < 0;
}

/// The signal lands anywhere in a loop of requests, and so often inside a lock.
bool terminate_inside_a_request() {
  churn();
  std::thread([busy = pthread_self()] {
    while (rounds < 1000) std::this_thread::yield();
    send_sigterm_to(busy);
  }).detach();
  for (;;) churn();
}

/// As libraries do that install a handler only over the default action.
bool find_the_default_action() {
  churn();
  struct sigaction before {};
  return sigaction(SIGTERM, nullptr, &before) == 0 && before.sa_handler == SIG_DFL &&
         std::signal(SIGTERM, SIG_IGN) == SIG_DFL;
}

sighandler_t replaced = nullptr;

/// This call isn't hooked, so it does give our handler.
bool call_the_replaced_handler() {
  churn();
  replaced = sysv_signal(SIGTERM, [](int signal) {
    if (replaced != SIG_DFL) replaced(signal);
    ++handled;
  });
  return raise(SIGTERM) == 0 && handled == 1;
}

}  // namespace

int main(int argc, char** argv) {
#define CASE(name) \
  { #name, name }
  const std::map<std::string_view, bool (*)()> cases{
      CASE(fork_while_threads_allocate),    CASE(exit_while_threads_allocate),
      CASE(exit_from_a_signal_handler),     CASE(free_after_the_drivers_teardown),
      CASE(count_calls_after_the_teardown), CASE(replace_the_process),
      CASE(exceed_the_file_size_limit),     CASE(spill_with_stderr_closed),
      CASE(read_through_the_signal),        CASE(handle_the_signal_from_before),
      CASE(handle_the_signal_from_after),   CASE(terminate_while_threads_allocate),
      CASE(terminate_while_asleep),         CASE(terminate_inside_a_request),
      CASE(find_the_default_action),        CASE(call_the_replaced_handler),
      CASE(signal_its_own_threads)};
  return argc == 2 && cases.contains(argv[1]) && cases.find(argv[1])->second() ? 0 : 1;
}
