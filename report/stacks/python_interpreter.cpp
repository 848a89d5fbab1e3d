#include "report/stacks/python_interpreter.h"

#include <unistd.h>

#include <cstring>

#include "report/base/process.h"
#include "report/base/text.h"

namespace spillway {
namespace {

// Byte offsets in CPython's objects that are the same in all supported versions.
constexpr size_t type_offset = 8;
constexpr size_t length_offset = 16;
constexpr size_t string_state_offset = 32;
constexpr size_t bytes_data_offset = 32;

/// From 3.12 on, a frame whose `owner` is at least this value is a shim. It runs none of the
/// program's code, and marks the place where C code called into Python.
constexpr char first_owner_of_a_shim = 3;

/// The interpreter that `at_exit` acts on. Python passes that callback no pointer of Spillway's.
std::atomic<PythonInterpreter*> registered{nullptr};

template <class T = const char*>
T field(const void* object, size_t offset) noexcept {
  T value;
  std::memcpy(static_cast<void*>(&value), static_cast<const char*>(object) + offset, sizeof value);
  return value;
}

}  // namespace

std::string PythonText::utf8() const {
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += width) {
    char32_t letter = 0;
    std::memcpy(&letter, &bytes[at], width);  // Both supported machines are little-endian.
    append_utf8(text, letter);
  }
  return text;
}

PythonInterpreter* PythonInterpreter::find(const Modules& modules, SpinLock& lock) {
  for (const Module& module : modules.all()) {
    if ((module.name.empty() || module.name.find("libpython") != std::string::npos) &&
        ElfImage(module.bias, module.segments).definition_of("_PyEval_EvalFrameDefault") !=
            nullptr) {
      return new PythonInterpreter(module, lock);
    }
  }
  return nullptr;
}

PythonInterpreter::PythonInterpreter(const Module& module, SpinLock& lock)
    : lock_(lock), module_name_(module.name) {
  // Look symbols up in the module's own table. `dlsym` could block on the loader's lock, and would
  // miss a libpython that was loaded with RTLD_LOCAL.
  const ElfImage image(module.bias, module.segments);
  const auto bind = [&]<class Pointer>(Pointer& pointer, const char* name) {
    const ElfImage::Symbol* symbol = image.definition_of(name);
    if (symbol != nullptr) pointer = reinterpret_cast<Pointer>(image.address_of(*symbol));
    return symbol != nullptr;
  };
  const ElfImage::Symbol& loop = *image.definition_of("_PyEval_EvalFrameDefault");
  eval_loop_ = image.address_of(loop);
  eval_loop_size_ = loop.st_size;
  if (!bind(py_.get_version, "Py_GetVersion")) return;
  version_ = split(py_.get_version(), ' ').at(0);

  const void* runtime = nullptr;
  const bool has_all =
      bind(runtime, "_PyRuntime") && bind(code_type_, "PyCode_Type") &&
      bind(py_.is_initialized, "Py_IsInitialized") &&
      (bind(py_.is_finalizing, "Py_IsFinalizing") || bind(py_.is_finalizing, "_Py_IsFinalizing")) &&
      bind(py_.this_thread_state, "PyGILState_GetThisThreadState") &&
      bind(py_.addr_to_line, "PyCode_Addr2Line") &&
      bind(py_.add_pending_call, "Py_AddPendingCall") &&
      bind(py_.import_module, "PyImport_ImportModule") &&
      bind(py_.new_function, "PyCFunction_NewEx") && bind(py_.call_method, "PyObject_CallMethod") &&
      bind(py_.build_value, "Py_BuildValue") && bind(py_.dec_ref, "Py_DecRef") &&
      bind(py_.clear_error, "PyErr_Clear");
  if (has_all && version_.starts_with("3.")) {
    layout_ = PythonLayout::of(leading_number(version_.substr(2)).value_or(0), runtime);
  }
}

bool PythonInterpreter::is_loaded(const Modules& modules) const noexcept {
  const Module* module = modules.around(eval_loop_);
  return module != nullptr && module->name == module_name_;
}

/// Returns whether the calling thread's frames are safe to read. During finalization, Python frees
/// the frames of daemon threads that are still in a C call. Checking `Py_IsFinalizing` isn't
/// enough, as finalization could start just after the check. So Spillway registers an `atexit`
/// handler, which runs before finalization. The handler takes `lock_`, which waits for a walk in
/// progress, and from then on only the exiting thread may read its frames.
bool PythonInterpreter::may_read_frames() {
  if (exiting_thread_ != 0) return kernel_thread_id() == exiting_thread_;
  if (py_.is_finalizing() != 0) return kernel_thread_id() == getpid();
  if (py_.is_initialized() == 0) return false;
  if (!has_asked_for_at_exit_) {
    has_asked_for_at_exit_ = py_.add_pending_call(register_at_exit, this) == 0;
  }
  return true;
}

/// Registers `at_exit` with Python's `atexit` module. This is a `Py_AddPendingCall` callback, so
/// Python runs it in the main thread with the GIL held, at the latest just before the `atexit`
/// handlers.
int PythonInterpreter::register_at_exit(void* self) {
  constexpr int takes_no_arguments = 4;
  static struct {
    const char* name = "spillway_at_exit";
    void* (*function)(void*, void*) = at_exit;
    int flags = takes_no_arguments;
    const char* doc = nullptr;
  } definition;  // This has the layout of PyMethodDef.

  registered = static_cast<PythonInterpreter*>(self);
  const Functions& py = registered.load()->py_;
  void* module = py.import_module("atexit");
  void* handler = module != nullptr ? py.new_function(&definition, nullptr, nullptr) : nullptr;
  if (handler != nullptr) py.dec_ref(py.call_method(module, "register", "O", handler));
  py.dec_ref(handler);
  py.dec_ref(module);
  py.clear_error();
  return 0;
}

void* PythonInterpreter::at_exit(void* /*self*/, void* /*arguments*/) {
  PythonInterpreter& python = *registered;
  if (getpid() == python.process_) {  // A forked child may have inherited the lock held.
    const LockGuard locked(python.lock_);
    python.exiting_thread_ = kernel_thread_id();
  }
  return python.py_.build_value("");  // None
}

std::span<PythonCall> PythonInterpreter::walk(std::span<PythonCall> calls) {
  const char* thread = layout_ && may_read_frames() ? py_.this_thread_state() : nullptr;
  if (thread == nullptr) return {};
  const PythonLayout& at = *layout_;
  const char* frame = field(thread, at.current_frame);
  if (frame != nullptr && at.frame_in_cframe) frame = field(frame, *at.frame_in_cframe);

  size_t count = 0;
  for (; frame != nullptr && count < calls.size(); frame = field(frame, at.previous)) {
    if (at.minor >= 12 && field<char>(frame, at.owner) >= first_owner_of_a_shim) {
      if (count > 0) calls[count - 1].is_entry = true;
      continue;
    }
    // 3.14 keeps flags in the low bits of the pointer to the code object.
    const auto* code = reinterpret_cast<const char*>(field<Address>(frame, at.code) & ~Address{7});
    if (code == nullptr || field(code, type_offset) != code_type_) continue;
    calls[count++] =
        at.minor == 10
            ? PythonCall{code, 2 * field<int>(frame, at.instruction), true}
            : PythonCall{code,
                         static_cast<int>(field(frame, at.instruction) - (code + at.instructions)),
                         at.minor == 11 && field<char>(frame, at.owner) != 0};
  }
  return calls.first(count);
}

/// Reads only compact strings, whose characters directly follow the object. An instance of a
/// subclass of `str` isn't compact, and reads as empty.
PythonText PythonInterpreter::text_of(const char* string) const noexcept {
  constexpr unsigned is_compact = 0x20;
  constexpr unsigned is_ascii = 0x40;
  const auto state = field<unsigned char>(string, string_state_offset);
  if ((state & is_compact) == 0) return {};
  const unsigned width = state >> 2 & 7;
  const size_t start =
      (state & is_ascii) != 0 ? layout_->ascii_characters : layout_->other_characters;
  return {{string + start, width * field<size_t>(string, length_offset)}, width};
}

PythonCode PythonInterpreter::code_of(const PythonCall& call) const noexcept {
  const char* table = field(call.code, layout_->line_table);
  return {text_of(field(call.code, layout_->file)),
          text_of(field(call.code, layout_->name)),
          {table + bytes_data_offset, field<size_t>(table, length_offset)},
          field<int>(call.code, layout_->first_line)};
}

int PythonInterpreter::line_of(const PythonCall& call) const {
  return py_.addr_to_line(call.code, call.instruction);
}

}  // namespace spillway
