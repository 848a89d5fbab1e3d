// Makes Spillway an NVTX tool (an "injection library"), so that reports can show the program's NVTX
// ranges and the names that it gives to threads and CUDA streams.
//
// NVTX is header-only, so each library that uses it has its own copy. At its first call, each copy
// loads the library that NVTX_INJECTION64_PATH names and calls its `InitializeInjectionNvtx2`,
// which fills in that copy's tables of callbacks.
#include <dlfcn.h>
#include <pthread.h>

#include <cstring>

#include "interpose/hooks/hook.h"
#include "report/base/text.h"
#include "report/stacks/given_names.h"

using namespace spillway;

namespace {

/// Mirrors the layout of `nvtxEventAttributes_t`, of which only the message is used.
struct Attributes {
  enum Type : std::int32_t {
    ascii = 1,
    wide = 2,
    registered = 3
  };  // NOLINT(performance-enum-size)

  std::array<std::uint64_t, 4> unused;
  Type type;
  const void* message;
};

/// Mirrors the layout of `NvtxExportTableCallbacks`.
struct Callbacks {
  size_t size;
  int (*function_table)(int module, void**** table, unsigned* last);
};

/// NVTX_NO_PUSH_POP_TRACKING, which a push or a pop returns when no tool is attached. Spillway
/// returns it too, so that the program sees no difference.
constexpr int no_tracking = -2;

std::string text_of(const char* text) { return text != nullptr ? text : ""; }

std::string text_of(const wchar_t* text) {
  std::string narrow;
  for (; text != nullptr && *text != 0; ++text) append_utf8(narrow, static_cast<char32_t>(*text));
  return narrow;
}

std::string text_of(const Attributes* event) {
  if (event == nullptr) return {};
  if (event->type == Attributes::wide) return text_of(static_cast<const wchar_t*>(event->message));
  const bool has_text = event->type == Attributes::ascii || event->type == Attributes::registered;
  return has_text ? text_of(static_cast<const char*>(event->message)) : "";
}

/// Runs `body`, which updates the tables of ranges and names, and swallows its exceptions.
///
/// The `ForkGuard` ensures that a child which is forked before CUDA starts inherits those tables
/// unlocked. A child that is forked later may inherit a lock that a report was holding, but
/// Spillway is disabled in such a child, so `body` is skipped there.
void update_tables(auto body) {
  if (Library::is_disabled()) return;
  const ForkGuard no_fork;
  guarded(body);
}

/// Returns the NVTX handle for a domain or a registered string. The handle is a pointer to an
/// interned copy of the text, which is never freed. To bound the memory, all new texts share one
/// handle once the table is full.
const char* handle_for(const std::string& text) {
  constexpr size_t most_handles = 65536;
  static auto* const texts = new std::set<std::string>;
  static constinit SpinLock lock;
  const LockGuard locked(lock);
  if (texts->size() == most_handles && !texts->contains(text)) return "(other names)";
  return texts->insert(text).first->c_str();
}

template <class Text>
const char* create_domain(Text name) {
  const char* handle = nullptr;
  update_tables([&] { handle = handle_for(text_of(name).substr(0, Ranges::longest_name)); });
  return handle;
}

template <class Text>
const char* register_string(const char* /*domain*/, Text text) {
  return create_domain(text);
}

/// Returns a range's name for reports: "domain: name", or just the name in the default domain.
template <class Text>
std::string name_in(const char* domain, Text name) {
  return (domain != nullptr && *domain != '\0' ? text_of(domain) + ": " : "") + text_of(name);
}

template <class Text>
int push_in(const char* domain, Text name) {
  update_tables([&] { Ranges::of_process().push(domain, name_in(domain, name)); });
  return no_tracking;
}

int pop_in(const char* domain) {
  update_tables([&] { Ranges::of_process().pop(domain); });
  return no_tracking;
}

template <class Text>
std::uint64_t start_in(const char* domain, Text name) {
  std::uint64_t id = 0;
  update_tables([&] { id = Ranges::of_process().start(name_in(domain, name)); });
  return id;
}

void end_in(const char* /*domain*/, std::uint64_t id) {
  update_tables([&] { Ranges::of_process().end(id); });
}

template <auto function, class... Parameters>
auto in_default_domain(Parameters... arguments) {
  return function(nullptr, arguments...);
}

/// NVTX expects the kernel's thread id (`gettid`), but many programs pass `pthread_self()`, so both
/// are accepted.
template <class Text>
void name_thread(std::uint32_t id, Text name) {
  if (id == static_cast<std::uint32_t>(pthread_self())) id = kernel_thread_id();
  update_tables([&] { GivenNames::of_threads().set(id, text_of(name)); });
}

template <class Text>
void name_stream(CUstream stream, Text name) {
  const auto key = reinterpret_cast<Address>(stream != nullptr ? stream : CU_STREAM_LEGACY);
  update_tables([&] { GivenNames::of_streams().set(key, text_of(name)); });
}

/// Installs Spillway's callbacks in one copy of NVTX. `fill(module, first_id, functions...)`
/// assigns the functions to consecutive callback ids. The numbers are the values of
/// `NvtxCallbackModule` and of each module's enumeration of callback ids in NVTX's headers.
void fill_tables(const Callbacks& nvtx) {
  using Event = const Attributes*;
  using Narrow = const char*;
  using Wide = const wchar_t*;
  const auto fill = [&](int module, unsigned first_id, auto*... functions) {
    void*** table = nullptr;
    unsigned last = 0;
    if (nvtx.function_table(module, &table, &last) == 0 || first_id + sizeof...(functions) > last)
      return;
    ((*table[first_id++] = reinterpret_cast<void*>(functions)), ...);
  };
  constexpr int core = 1;
  constexpr int cuda = 2;
  constexpr int cuda_runtime = 4;
  constexpr int domains = 5;
  fill(core, 4, &in_default_domain<start_in<Event>, Event>,
       &in_default_domain<start_in<Narrow>, Narrow>, &in_default_domain<start_in<Wide>, Wide>,
       &in_default_domain<end_in, std::uint64_t>, &in_default_domain<push_in<Event>, Event>,
       &in_default_domain<push_in<Narrow>, Narrow>, &in_default_domain<push_in<Wide>, Wide>,
       &in_default_domain<pop_in>);
  fill(core, 14, &name_thread<Narrow>, &name_thread<Wide>);
  fill(cuda, 5, &name_stream<Narrow>, &name_stream<Wide>);
  fill(cuda_runtime, 3, &name_stream<Narrow>, &name_stream<Wide>);
  fill(domains, 2, &start_in<Event>, &end_in, &push_in<Event>, &pop_in);
  fill(domains, 10, &register_string<Narrow>, &register_string<Wide>, &create_domain<Narrow>,
       &create_domain<Wide>);
}

/// Returns whether SPILLWAY_STACKS gives a depth above 0. This reads the variable directly, because
/// the settings aren't parsed until the first CUDA call.
bool wants_stacks() {
  const char* value = std::getenv("SPILLWAY_STACKS");
  return value != nullptr && leading_number(trimmed(value)).value_or(0) > 0;
}

/// Names this library in NVTX_INJECTION64_PATH. NVTX supports only one tool, so if the variable
/// already names another, Spillway leaves it alone and only records the conflict.
[[gnu::constructor]] void offer_to_nvtx() {
  constexpr const char* variable = "NVTX_INJECTION64_PATH";
  Dl_info own{};
  if (!wants_stacks() || dladdr(&no_tracking, &own) == 0) return;
  const char* tool = std::getenv(variable);
  if (tool == nullptr) setenv(variable, own.dli_fname, 0);
  if (tool != nullptr && std::strcmp(tool, own.dli_fname) != 0) other_nvtx_tool = tool;
}

}  // namespace

/// Called by each copy of NVTX when it initialises. Returns 0, for "no tool", unless
/// SPILLWAY_STACKS gives a depth: a child process may have inherited NVTX_INJECTION64_PATH without
/// that setting.
SPILLWAY_EXPORT int InitializeInjectionNvtx2(const void* (*export_table)(std::uint32_t id)) {
  constexpr std::uint32_t callbacks_id = 1;
  const auto* callbacks = static_cast<const Callbacks*>(export_table(callbacks_id));
  if (callbacks == nullptr || !wants_stacks()) return 0;
  fill_tables(*callbacks);
  return 1;
}
