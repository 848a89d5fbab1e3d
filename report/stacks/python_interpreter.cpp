#include "report/stacks/python_interpreter.h"

#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <memory>

#include "report/base/process.h"
#include "report/base/text.h"

namespace spillway {
namespace {

/// The size in bytes of one unit of bytecode.
constexpr int code_unit = 2;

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

/// Returns the start of the copy of `code`'s bytecode that `frame` runs, or null if Python has
/// freed that copy.
///
/// When a new thread needs a slot in the array of copies, it replaces the array with a larger one.
/// Python delays freeing the old array, but not for the sake of a thread that has left the
/// interpreter for a C call, as this thread may have. So an entry counts only if its array is still
/// the current one after the entry was read. Reading a freed array does no harm, because Python's
/// allocator, mimalloc, keeps its arenas mapped.
const char* bytecode_copy_of(const char* frame, const char* code,
                             const PythonLayout::ThreadLocalBytecode& at) noexcept {
  using Array = const char* const*;
  const auto* current = reinterpret_cast<const Array*>(code + at.copies);
  const auto index = field<std::int32_t>(frame, at.index);
  while (true) {
    const Array array = __atomic_load_n(current, __ATOMIC_ACQUIRE);
    // The array's first word is its size, and the entries follow.
    const char* copy = __atomic_load_n(array + 1 + index, __ATOMIC_ACQUIRE);
    if (__atomic_load_n(current, __ATOMIC_ACQUIRE) == array) return copy;
  }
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
      bind(py_.find_line, "_PyCode_CheckLineNumber") &&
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
/// Python runs it in the main thread, where the whole C API may be used, at the latest just before
/// the `atexit` handlers.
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
    if (code == nullptr || field(code, at.type) != code_type_) continue;
    const bool is_entry = at.minor == 10 || (at.minor == 11 && field<char>(frame, at.owner) != 0);
    calls[count++] = {code, instruction_of(frame, code), is_entry};
  }
  return calls.first(count);
}

/// Returns the value for `PythonCall::instruction`. All copies of a code object's bytecode have
/// each instruction at the same offset, so the result doesn't depend on the thread.
int PythonInterpreter::instruction_of(const char* frame, const char* code) const noexcept {
  const PythonLayout& at = *layout_;
  if (at.minor == 10) return code_unit * field<int>(frame, at.instruction);

  const auto offset_in = [&](const char* bytecode) {
    const Address offset =
        field<Address>(frame, at.instruction) - reinterpret_cast<Address>(bytecode);
    return offset < code_unit * field<size_t>(code, at.length) ? static_cast<int>(offset) : -1;
  };
  // The main thread always runs the original bytecode, which is part of the code object.
  const int in_original = offset_in(code + at.instructions);
  if (in_original >= 0 || !at.thread_local_bytecode) return in_original;
  return offset_in(bytecode_copy_of(frame, code, *at.thread_local_bytecode));
}

/// Reads only compact strings, whose characters directly follow the object. An instance of a
/// subclass of `str` isn't compact, and reads as empty.
PythonText PythonInterpreter::text_of(const char* string) const noexcept {
  constexpr unsigned kind_mask = 0x7;
  constexpr unsigned is_compact = 0x8;
  constexpr unsigned is_ascii = 0x10;
  const unsigned state = field<unsigned>(string, layout_->string_state) >> layout_->string_kind_bit;
  if ((state & is_compact) == 0) return {};
  const unsigned width = state & kind_mask;
  const size_t start =
      (state & is_ascii) != 0 ? layout_->ascii_characters : layout_->other_characters;
  return {{string + start, width * field<size_t>(string, layout_->length)}, width};
}

PythonCode PythonInterpreter::code_of(const PythonCall& call) const noexcept {
  const char* table = field(call.code, layout_->line_table);
  return {text_of(field(call.code, layout_->file)),
          text_of(field(call.code, layout_->name)),
          {table + layout_->bytes_data, field<size_t>(table, layout_->length)},
          field<int>(call.code, layout_->first_line)};
}

/// This avoids `PyCode_Addr2Line`, which reads data that another thread changes when it starts a
/// profiler or a debugger, and which locks the code object in some free-threaded releases of 3.14.
/// `_PyCode_CheckLineNumber` reads only the line table, which never changes.
int PythonInterpreter::line_of(const PythonCall& call) const {
  const PythonCode code = code_of(call);
  if (call.instruction < 0) return code.first_line;

  // This has the layout of PyCodeAddressRange, and points before the table's first entry.
  struct {
    int start = -1;
    int end = 0;
    int line = -1;
    struct {
      int line;
      const char* next;
      const char* end;
    } table;
  } cursor{.table = {code.first_line, std::to_address(code.line_table.begin()),
                     std::to_address(code.line_table.end())}};
  return py_.find_line(call.instruction, &cursor);
}

}  // namespace spillway
