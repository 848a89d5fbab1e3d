// The calls that end a program without running its exit handlers. Each gets a report first. The C
// library's own calls between them pass us by, so every form needs a hook.
#include <alloca.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdlib>

#include "interpose/callers/arenas.h"
#include "interpose/hooks/libc/next_call.h"
#include "report/triggers/termination.h"

using namespace spillway;

namespace {

[[gnu::constructor]] void find_all() {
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

int replace_process(auto real, auto... arguments) {
  report_before(by_exec);
  const int result = real(arguments...);
  withdraw_report();
  return result;
}

/// Gathers the arguments of an `execl` for `exec(words)`, and leaves `rest` just after their null.
int with_words(const char* first, va_list& rest, auto exec) {
  va_list counting;
  va_copy(counting, rest);
  size_t count = 1;
  for (const char* word = first; word != nullptr; word = va_arg(counting, char*)) ++count;
  va_end(counting);
  // On the stack, since the caller may be a signal handler or the child of `vfork`.
  auto** words = static_cast<char**>(alloca(count * sizeof(char*)));
  words[0] = const_cast<char*>(first);
  for (size_t at = 1; at < count; ++at) words[at] = va_arg(rest, char*);
  const int result = exec(words);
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

int execve(const char* path, char* const words[], char* const environment[]) noexcept {
  return replace_process(SPILLWAY_NEXT(execve), path, words, environment);
}

int execvpe(const char* name, char* const words[], char* const environment[]) noexcept {
  return replace_process(SPILLWAY_NEXT(execvpe), name, words, environment);
}

int fexecve(int file, char* const words[], char* const environment[]) noexcept {
  return replace_process(SPILLWAY_NEXT(fexecve), file, words, environment);
}

int execv(const char* path, char* const words[]) noexcept {
  return replace_process(SPILLWAY_NEXT(execv), path, words);
}

int execvp(const char* name, char* const words[]) noexcept {
  return replace_process(SPILLWAY_NEXT(execvp), name, words);
}

int execl(const char* path, const char* first, ...) noexcept {
  va_list rest;
  va_start(rest, first);
  return with_words(first, rest, [&](char** words) { return execv(path, words); });
}

int execlp(const char* name, const char* first, ...) noexcept {
  va_list rest;
  va_start(rest, first);
  return with_words(first, rest, [&](char** words) { return execvp(name, words); });
}

int execle(const char* path, const char* first, ...) noexcept {
  va_list rest;
  va_start(rest, first);
  return with_words(first, rest,
                    [&](char** words) { return execve(path, words, va_arg(rest, char**)); });
}
}
#pragma GCC visibility pop
