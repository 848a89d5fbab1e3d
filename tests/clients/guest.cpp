// A program that puts Spillway in an awkward place: across a fork, under the loader's locks, in a
// cancelled thread, on a small stack or beneath a signal handler. It exits with 0 if all went well.
// usage: guest CASE [ARGUMENT]
#include <link.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>

#include "interpose/driver/next_dlsym.h"
#include "tests/clients/thin_runtime.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace {

using namespace std::chrono_literals;

constexpr size_t MiB = size_t{1} << 20;

std::string argument;

// The functions at the end of this file call these.
thread_local void (*under_the_loaders_lock)() = nullptr;
std::function<void()> in_a_constructor;
thread_local int mallocs_until_signal = 0;
std::atomic<size_t> modules_visited{0};

bool await(const std::atomic<bool>& flag) {
  while (!flag) std::this_thread::sleep_for(1ms);
  return true;
}

int status_of_child(const std::function<void()>& work) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    work();
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

void load(const char* library) {
  if (dlopen(library, RTLD_NOW) == nullptr) _exit(3);
}

/// It allocates on both sides of a small device's size, by each family of calls.
bool spill(const ThinRuntime& cuda) {
  CUdeviceptr block = 0;
  CUmemGenericAllocationHandle handle = 0;
  const CUmemAllocationProp on_device{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  const auto create = cuda.find<decltype(cuMemCreate)>("cuMemCreate");
  const auto in_stream = cuda.find<decltype(cuMemAllocAsync)>("cuMemAllocAsync");
  return cuda.malloc(&block, 1000) == CUDA_SUCCESS &&
         cuda.malloc(&block, 100 * MiB) == CUDA_SUCCESS && cuda.free(block) == CUDA_SUCCESS &&
         in_stream(&block, 100 * MiB, nullptr) == CUDA_SUCCESS &&
         create(&handle, 100 * MiB, &on_device, 0) == CUDA_SUCCESS &&
         cuda.malloc(&block, size_t{1} << 46) == CUDA_ERROR_OUT_OF_MEMORY;
}

/// Another thread forks while this one is as far inside the loader as `argument` takes it.
bool fork_beside_the_loader() {
  const auto cuda = argument == "allocate" ? std::make_unique<ThinRuntime>() : nullptr;
  static std::atomic<bool> may_fork{false};
  int status = -1;
  std::thread forker([&] {
    await(may_fork);
    // By its path, as a search would read glibc's cache of paths. A `dlopen` in the parent unmaps
    // that cache before it forgets it, and a fork in between crashes the child with or without
    // Spillway.
    status = status_of_child([] { load("$ORIGIN/libtensorflow_version.so"); });
  });
  under_the_loaders_lock = [] {
    if (!may_fork.exchange(true)) std::this_thread::sleep_for(200ms);
  };
  CUdeviceptr block = 0;
  if (argument == "load") load("libutil.so.1");
  if (argument == "look-up" && dlsym(RTLD_DEFAULT, "cuInit") != nullptr) return false;
  if (cuda != nullptr) cuda->check(cuda->malloc(&block, 1000));
  may_fork = true;
  forker.join();
  return status == 0;
}

/// `argument` is a library that calls `on_library_start`.
bool start_from_a_constructor_and_beside_it() {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  const auto start = reinterpret_cast<decltype(&cuInit)>(dlsym(driver, "cuInit"));
  std::atomic<bool> is_loading{false};
  std::atomic<int> started{0};
  in_a_constructor = [&] {
    is_loading = true;
    std::this_thread::sleep_for(200ms);
    started += start(0) == CUDA_SUCCESS ? 1 : 0;
  };
  std::thread other([&] { started += await(is_loading) && start(0) == CUDA_SUCCESS ? 1 : 0; });
  load(argument.c_str());
  other.join();
  return started == 2;
}

bool allocate_while_listing_modules_and_beside_it() {
  static std::atomic<bool> is_listing{false};
  static std::atomic<bool> is_ready{false};
  static const auto allocate = [](const ThinRuntime& cuda) {
    CUdeviceptr block = 0;
    cuda.check(cuda.malloc(&block, 1000));
  };
  ThinRuntime cuda;
  std::thread other([] {
    const ThinRuntime own;
    is_ready = true;
    await(is_listing);
    allocate(own);
  });
  await(is_ready);
  const auto visit = [](dl_phdr_info* /*module*/, size_t /*size*/, void* runtime) {
    is_listing = true;
    std::this_thread::sleep_for(200ms);
    allocate(*static_cast<ThinRuntime*>(runtime));
    return 1;
  };
  dl_iterate_phdr(visit, &cuda);
  other.join();
  return true;
}

void* run_in_thread(std::function<void()> work, const pthread_attr_t* attributes = nullptr) {
  const auto run = [](void* function) -> void* {
    (*static_cast<std::function<void()>*>(function))();
    return nullptr;
  };
  pthread_t thread{};
  void* result = &result;
  if (pthread_create(&thread, attributes, run, &work) == 0) pthread_join(thread, &result);
  return result == PTHREAD_CANCELED ? PTHREAD_CANCELED : nullptr;
}

bool allocate_with_a_cancellation_pending() {
  bool has_spilled = false;
  const void* result = run_in_thread([&] {
    pthread_cancel(pthread_self());
    has_spilled = spill(ThinRuntime());
    pthread_testcancel();
  });
  return has_spilled && result == PTHREAD_CANCELED;
}

/// The driver's own wait is a cancellation point, so the thread unwinds through the hook.
bool be_cancelled_inside_the_driver() {
  const ThinRuntime cuda;
  CUdeviceptr block = 0;
  void* flag = nullptr;
  cuda.check(cuda.malloc(&block, 1000));
  cuda.check(cuda.find<decltype(cuMemHostAlloc)>("cuMemHostAlloc")(&flag, 4, 0));
  cuda.check(cuda.find<decltype(cuStreamWaitValue32)>("cuStreamWaitValue32")(
      nullptr, reinterpret_cast<CUdeviceptr>(flag), 1, 0));
  const void* result = run_in_thread([&] {
    pthread_cancel(pthread_self());
    cuda.free(block);
  });
  *static_cast<std::atomic<int>*>(flag) = 1;
  return result == PTHREAD_CANCELED && cuda.free(block) == CUDA_SUCCESS;
}

/// The thread has used `argument` bytes of its stack already.
bool spill_on_the_smallest_stack() {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const auto size = static_cast<size_t>(sysconf(_SC_THREAD_STACK_MIN));
  auto* guard = static_cast<char*>(
      mmap(nullptr, page + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(guard, page, PROT_NONE);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstack(&attributes, guard + page, size);
  const ThinRuntime loads_the_driver;
  bool has_spilled = false;
  run_in_thread(
      [&] {
        *static_cast<volatile char*>(alloca(std::stoul(argument))) = 0;
        has_spilled = spill(ThinRuntime());
      },
      &attributes);
  return has_spilled;
}

/// A handler ends the process from inside each `malloc` of a request in turn, some of which come
/// under Spillway's locks. Prints how many processes have ended so.
bool end_from_inside_a_request() {
  const bool raises = argument == "raise";
  for (int count = 1;; ++count) {
    const int status = status_of_child([&] {
      const ThinRuntime cuda;
      CUdeviceptr block = 0;
      cuda.check(cuda.malloc(&block, 1000));
      std::signal(SIGUSR1, [](int /*signal*/) {
        if (argument == "raise") raise(SIGTERM);
        _exit(7);
      });
      mallocs_until_signal = count;
      cuda.malloc(&block, 40 * MiB);
      raise(mallocs_until_signal > 0 ? SIGKILL : SIGSEGV);
    });
    if (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL)
      return std::printf("%d\n", count - 1) > 0;
    if (status != (raises ? SIGTERM : 7 << 8)) return false;
  }
}

/// `argument` is a folder of libraries named by number. Prints how many modules were visited for
/// the second and for the last.
bool load_many_libraries() {
  std::printf("%zu", [] {
    size_t last = 0;
    for (int number = 0;; ++number) {
      modules_visited = 0;
      const std::string path = argument + '/' + std::to_string(number) + ".so";
      if (dlopen(path.c_str(), RTLD_NOW) == nullptr) return last;
      last = modules_visited;
      if (number == 1) std::printf("%zu ", last);
    }
  }());
  return true;
}

}  // namespace

EXPORTED void on_library_start() {
  if (in_a_constructor) in_a_constructor();
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
EXPORTED int dl_iterate_phdr(int (*visit)(dl_phdr_info*, size_t, void*), void* data) {
  struct Visitor {
    decltype(visit) function;
    void* data;
  } visitor{visit, data};
  // Spillway's `dlsym` may be the caller.
  static const auto next = reinterpret_cast<decltype(&dl_iterate_phdr)>(
      dlvsym(RTLD_NEXT, "dl_iterate_phdr", SPILLWAY_FIRST_GLIBC));
  const auto watch = [](dl_phdr_info* module, size_t size, void* inner) {
    ++modules_visited;
    if (under_the_loaders_lock != nullptr) under_the_loaders_lock();
    return static_cast<Visitor*>(inner)->function(module, size, static_cast<Visitor*>(inner)->data);
  };
  return next(watch, &visitor);
}

// NOLINTBEGIN(clang-diagnostic-reserved-*,bugprone-reserved-identifier,readability-inconsistent-*)
extern "C" void* __libc_malloc(size_t size);

EXPORTED void* malloc(size_t size) noexcept {
  if (mallocs_until_signal > 0) {
    if (--mallocs_until_signal == 0) raise(SIGUSR1);
  }
  return __libc_malloc(size);
}
// NOLINTEND(clang-diagnostic-reserved-*,bugprone-reserved-identifier,readability-inconsistent-*)

int main(int argc, char** argv) {
#define CASE(name) \
  { #name, name }
  const std::map<std::string_view, bool (*)()> cases{
      CASE(fork_beside_the_loader),
      CASE(start_from_a_constructor_and_beside_it),
      CASE(allocate_while_listing_modules_and_beside_it),
      CASE(allocate_with_a_cancellation_pending),
      CASE(be_cancelled_inside_the_driver),
      CASE(spill_on_the_smallest_stack),
      CASE(end_from_inside_a_request),
      CASE(load_many_libraries)};
  if (argc > 2) argument = argv[2];
  return argc > 1 && cases.contains(argv[1]) && cases.find(argv[1])->second() ? 0 : 1;
}
