// Spillway as NVTX's tool. Each library that uses NVTX has its own copy of it, which at its first
// call loads the tool that NVTX_INJECTION64_PATH names. The tool then fills in tables of functions.
#include <dlfcn.h>
#include <pthread.h>

#include <cstring>

#include "interpose/hooks/hook.h"
#include "report/base/text.h"
#include "report/stacks/given_names.h"

using namespace spillway;

namespace {

/// As `nvtxEventAttributes_t`.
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

/// As `NvtxExportTableCallbacks`.
struct Callbacks {
  size_t size;
  int (*function_table)(int module, void**** table, unsigned* last);
};

/// What a push or a pop returns where there is no tool, so that the program sees no difference.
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

/// A process that forks before it starts CUDA leaves its child these tables, unlocked. Afterwards a
/// report may be reading them, but the child has no use for them.
void quietly(auto body) {
  if (Library::is_disabled()) return;
  const ForkGuard no_fork;
  guarded(body);
}

/// The handle of a domain or a registered string is its text, which is kept for good.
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
  quietly([&] { handle = handle_for(text_of(name).substr(0, Ranges::longest_name)); });
  return handle;
}

template <class Text>
const char* register_string(const char* /*domain*/, Text text) {
  return create_domain(text);
}

template <class Text>
std::string name_in(const char* domain, Text name) {
  return (domain != nullptr && *domain != '\0' ? text_of(domain) + ": " : "") + text_of(name);
}

template <class Text>
int push_in(const char* domain, Text name) {
  quietly([&] { Ranges::of_process().push(domain, name_in(domain, name)); });
  return no_tracking;
}

int pop_in(const char* domain) {
  quietly([&] { Ranges::of_process().pop(domain); });
  return no_tracking;
}

template <class Text>
std::uint64_t start_in(const char* domain, Text name) {
  std::uint64_t id = 0;
  quietly([&] { id = Ranges::of_process().start(name_in(domain, name)); });
  return id;
}

void end_in(const char* /*domain*/, std::uint64_t id) {
  quietly([&] { Ranges::of_process().end(id); });
}

template <auto function, class... Parameters>
auto in_default_domain(Parameters... arguments) {
  return function(nullptr, arguments...);
}

/// NVTX wants the kernel's id, but many programs pass `pthread_self()`.
template <class Text>
void name_thread(std::uint32_t id, Text name) {
  if (id == static_cast<std::uint32_t>(pthread_self())) id = kernel_thread_id();
  quietly([&] { GivenNames::of_threads().set(id, text_of(name)); });
}

template <class Text>
void name_stream(CUstream stream, Text name) {
  const auto key = reinterpret_cast<Address>(stream != nullptr ? stream : CU_STREAM_LEGACY);
  quietly([&] { GivenNames::of_streams().set(key, text_of(name)); });
}

/// The numbers are those of `NvtxCallbackModule` and of each module's callback ids.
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

/// Only the variable is looked at, since reading all the settings is left to the first CUDA call.
bool wants_stacks() {
  const char* value = std::getenv("SPILLWAY_STACKS");
  return value != nullptr && leading_number(trimmed(value)).value_or(0) > 0;
}

/// NVTX takes one tool, so one that is named already stays.
[[gnu::constructor]] void offer_to_nvtx() {
  constexpr const char* variable = "NVTX_INJECTION64_PATH";
  Dl_info own{};
  if (!wants_stacks() || dladdr(&no_tracking, &own) == 0) return;
  const char* tool = std::getenv(variable);
  if (tool == nullptr) setenv(variable, own.dli_fname, 0);
  if (tool != nullptr && std::strcmp(tool, own.dli_fname) != 0) other_nvtx_tool = tool;
}

}  // namespace

/// A child process may have inherited the variable without the setting. It then has no tool.
SPILLWAY_EXPORT int InitializeInjectionNvtx2(const void* (*export_table)(std::uint32_t id)) {
  constexpr std::uint32_t callbacks_id = 1;
  const auto* callbacks = static_cast<const Callbacks*>(export_table(callbacks_id));
  if (callbacks == nullptr || !wants_stacks()) return 0;
  fill_tables(*callbacks);
  return 1;
}
