// Hooks for the libc calls that end or replace a process without running its `atexit` handlers:
// `_exit`, `quick_exit` and the `exec` family. Each hook has the final report written first.
//
// Each variant needs its own hook, because glibc's internal calls (from `execl` to `execve`, for
// example) bypass symbol interposition.
#include <alloca.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdlib>

#include "interpose/callers/arenas.h"
#include "interpose/hooks/libc/next_call.h"
#include "report/triggers/termination.h"

using namespace spillway;

namespace {

/// Looks up the real functions at load time, because a signal handler may be the first to call one,
/// and `dlsym` isn't safe there.
[[gnu::constructor]] void find_real_functions() {
  SPILLWAY_NEXT(_exit);
  SPILLWAY_NEXT(quick_exit);
  SPILLWAY_NEXT(execv);
  SPILLWAY_NEXT(execvp);
  SPILLWAY_NEXT(execve);
  SPILLWAY_NEXT(execvpe);
  SPILLWAY_NEXT(fexecve);
}

constexpr Ending by_exit{Reason::exit, "_exit"};
constexpr Ending by_exec{Reason::exit, "exec", true};

/// Writes the final report and calls `real`, one of the `exec` functions. If that returns, it has
/// failed and the program continues, so the report is deleted.
int replace_process(auto real, auto... arguments) {
  report_before(by_exec);
  const int result = real(arguments...);
  withdraw_report();
  return result;
}

/// Collects the variadic arguments of an `execl`-style call into a null-terminated array, and
/// returns `exec(array)`. While `exec` runs, `rest` is positioned just after the null, which is
/// where `execle` has its environment. This function calls `va_end` on `rest`.
int exec_with_argv(const char* first, va_list& rest, auto exec) {
  va_list counting;
  va_copy(counting, rest);
  size_t count = 1;
  for (const char* word = first; word != nullptr; word = va_arg(counting, char*)) ++count;
  va_end(counting);
  // `malloc` isn't safe here, because the caller may be a signal handler or the child of `vfork`.
  auto** argv = static_cast<char**>(alloca(count * sizeof(char*)));
  argv[0] = const_cast<char*>(first);
  for (size_t at = 1; at < count; ++at) argv[at] = va_arg(rest, char*);
  const int result = exec(argv);
  va_end(rest);
  return result;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void _exit(int status) {
  if (status != 0) arenas::explain_failure();
  report_before(by_exit);
  SPILLWAY_NEXT(_exit)(status);
  __builtin_unreachable();
}

void _Exit(int status) noexcept { _exit(status); }

void quick_exit(int status) noexcept {
  if (status != 0) arenas::explain_failure();
  report_before(by_exit);
  SPILLWAY_NEXT(quick_exit)(status);
  __builtin_unreachable();
}

int execve(const char* path, char* const argv[], char* const environment[]) noexcept {
  return replace_process(SPILLWAY_NEXT(execve), path, argv, environment);
}

int execvpe(const char* name, char* const argv[], char* const environment[]) noexcept {
  return replace_process(SPILLWAY_NEXT(execvpe), name, argv, environment);
}

int fexecve(int file, char* const argv[], char* const environment[]) noexcept {
  return replace_process(SPILLWAY_NEXT(fexecve), file, argv, environment);
}

int execv(const char* path, char* const argv[]) noexcept {
  return replace_process(SPILLWAY_NEXT(execv), path, argv);
}

int execvp(const char* name, char* const argv[]) noexcept {
  return replace_process(SPILLWAY_NEXT(execvp), name, argv);
}

int execl(const char* path, const char* first, ...) noexcept {
  va_list rest;
  va_start(rest, first);
  return exec_with_argv(first, rest, [&](char** argv) { return execv(path, argv); });
}

int execlp(const char* name, const char* first, ...) noexcept {
  va_list rest;
  va_start(rest, first);
  return exec_with_argv(first, rest, [&](char** argv) { return execvp(name, argv); });
}

int execle(const char* path, const char* first, ...) noexcept {
  va_list rest;
  va_start(rest, first);
  return exec_with_argv(first, rest,
                        [&](char** argv) { return execve(path, argv, va_arg(rest, char**)); });
}
}
#pragma GCC visibility pop
