#include "interpose/callers/running_python.h"

#include <dlfcn.h>

#include <atomic>
#include <optional>

#include "pools/base/scope_exit.h"

namespace spillway::running_python {
namespace {

/// The functions of CPython's C API that this file uses. Spillway doesn't link libpython. `dlsym`
/// finds them because an interpreter has to make them global for its extension modules.
struct Api {
  int (*is_initialized)() = nullptr;
  int (*has_gil)() = nullptr;
  void* (*imported_modules)() = nullptr;
  void* (*dictionary_of)(void* module) = nullptr;
  void* (*get_item)(void* dictionary, const char* key) = nullptr;
  int (*set_item)(void* dictionary, void* key, void* value) = nullptr;
  int (*delete_item)(void* dictionary, void* key) = nullptr;
  void* (*new_bytes)(const char* text) = nullptr;
  const char* (*text_of)(void* string) = nullptr;
  void (*release)(void* object) = nullptr;
  void (*clear_error)() = nullptr;
  int (*add_pending_call)(int (*function)(void*), void* argument) = nullptr;
  void* (*call)(void* function, void* arguments) = nullptr;
  void* (*release_gil)() = nullptr;
  void (*take_gil)(void* thread) = nullptr;
  int (*enter)() = nullptr;
  void (*leave)(int state) = nullptr;
  void* (*new_dictionary)() = nullptr;
  void* (*new_file_name)(const char* path) = nullptr;
  int (*set_named_item)(void* dictionary, const char* key, void* value) = nullptr;
  void* (*run)(const char* source, int start, void* globals, void* locals, void* flags) = nullptr;

  /// Returns a borrowed reference to a global variable of an imported module, or null if the module
  /// or the variable doesn't exist.
  void* global(const char* module_name, const char* name) const {
    void* module = get_item(imported_modules(), module_name);
    void* globals = module != nullptr ? dictionary_of(module) : nullptr;
    return globals != nullptr ? get_item(globals, name) : nullptr;
  }
};

std::optional<Api> find_api() {
  const auto bind = []<class Pointer>(Pointer& pointer, const char* name) {
    pointer = reinterpret_cast<Pointer>(dlsym(RTLD_DEFAULT, name));
    return pointer != nullptr;
  };
  Api api;
  const bool has_all =
      bind(api.is_initialized, "Py_IsInitialized") && bind(api.has_gil, "PyGILState_Check") &&
      bind(api.imported_modules, "PyImport_GetModuleDict") &&
      bind(api.dictionary_of, "PyModule_GetDict") && bind(api.get_item, "PyDict_GetItemString") &&
      bind(api.set_item, "PyDict_SetItem") && bind(api.delete_item, "PyDict_DelItem") &&
      bind(api.new_bytes, "PyBytes_FromString") && bind(api.text_of, "PyUnicode_AsUTF8") &&
      bind(api.release, "Py_DecRef") && bind(api.clear_error, "PyErr_Clear") &&
      bind(api.add_pending_call, "Py_AddPendingCall") && bind(api.call, "PyObject_CallObject") &&
      bind(api.release_gil, "PyEval_SaveThread") && bind(api.take_gil, "PyEval_RestoreThread") &&
      bind(api.enter, "PyGILState_Ensure") && bind(api.leave, "PyGILState_Release") &&
      bind(api.new_dictionary, "PyDict_New") &&
      bind(api.new_file_name, "PyUnicode_DecodeFSDefault") &&
      bind(api.set_named_item, "PyDict_SetItemString") && bind(api.run, "PyRun_StringFlags");
  // Clear the failed look-up's error, or the program's next `dlerror` would return it.
  if (!has_all) dlerror();
  return has_all ? std::optional(api) : std::nullopt;
}

std::optional<Api> api_if_this_thread_has_the_gil() {
  const std::optional<Api> api = find_api();
  return api && api->is_initialized() != 0 && api->has_gil() != 0 ? api : std::nullopt;
}

constinit std::atomic<const Api*> api_for_pending_calls{nullptr};

}  // namespace

std::string version_of(const char* module) {
  const std::optional<Api> api = api_if_this_thread_has_the_gil();
  if (!api) return {};
  void* version = api->global(module, "__version__");
  const char* text = version != nullptr ? api->text_of(version) : nullptr;
  api->clear_error();
  return text != nullptr ? text : "";
}

bool set_variable(const char* name, const char* value) {
  const std::optional<Api> api = api_if_this_thread_has_the_gil();
  if (!api) return false;
  // `os.environ` keeps its contents in this dictionary, as bytes.
  void* variables = api->global("posix", "environ");
  void* key = api->new_bytes(name);
  void* text = api->new_bytes(value != nullptr ? value : "");
  const bool is_done = variables != nullptr && key != nullptr && text != nullptr &&
                       (value != nullptr ? api->set_item(variables, key, text)
                                         : api->delete_item(variables, key)) == 0;
  api->release(key);
  api->release(text);
  api->clear_error();
  return is_done;
}

/// The pointer stays valid, because the dynamic loader never unloads a library in which
/// `dlsym(RTLD_DEFAULT)` has found a symbol for Spillway.
IsInitialized find_is_initialized() {
  const auto found = reinterpret_cast<IsInitialized>(dlsym(RTLD_DEFAULT, "Py_IsInitialized"));
  // Clear the failed look-up's error, or the program's next `dlerror` would return it.
  if (found == nullptr) dlerror();
  return found != nullptr && found() != 0 ? found : nullptr;
}

bool prepare_pending_calls() {
  static const std::optional<Api> api = find_api();
  if (api) api_for_pending_calls = &*api;
  return api.has_value();
}

bool add_pending_call(int (*function)(void*), void* argument) noexcept {
  const Api* api = api_for_pending_calls;
  return api != nullptr && api->is_initialized() != 0 &&
         api->add_pending_call(function, argument) == 0;
}

void with_gil(const std::function<void()>& work) {
  const Api& api = *api_for_pending_calls;
  if (api.is_initialized() == 0) return;
  const int state = api.enter();
  // No `ScopeExit` here: Python may end this thread by unwinding it, and it then lacks the GIL.
  try {
    work();
  } catch (const std::exception&) {
    api.leave(state);
    throw;
  }
  api.leave(state);
}

void call(const char* module, const char* function) {
  const Api& api = *api_for_pending_calls;
  if (void* found = api.global(module, function)) api.release(api.call(found, nullptr));
  api.clear_error();
}

std::string run_script(const std::string& path, const std::string& source,
                       const std::string& argument) {
  constexpr int as_a_file = 257;  // Py_file_input
  const Api& api = *api_for_pending_calls;
  void* globals = api.new_dictionary();
  const ScopeExit clean_up([&] {
    api.release(globals);
    api.clear_error();
  });
  for (const auto& [name, text] :
       {std::pair("__file__", &path), std::pair("argument", &argument)}) {
    void* value = api.new_file_name(text->c_str());
    const bool is_set =
        globals != nullptr && value != nullptr && api.set_named_item(globals, name, value) == 0;
    api.release(value);
    if (!is_set) return {};
  }
  api.release(api.run(source.c_str(), as_a_file, globals, globals, nullptr));
  api.clear_error();
  void* answer = api.get_item(globals, "answer");
  const char* text = answer != nullptr ? api.text_of(answer) : nullptr;
  return text != nullptr ? text : "";
}

void without_gil(const std::function<void()>& wait) {
  const Api& api = *api_for_pending_calls;
  void* thread = api.release_gil();
  const ScopeExit take_it_back([&] { api.take_gil(thread); });
  wait();
}

}  // namespace spillway::running_python
