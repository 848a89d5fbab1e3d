// Two questions about a real driver library that several parts of the loader ask.
#pragma once

#include "interpose/driver/driver_libraries.h"
#include "report/base/text.h"
#include "report/stacks/elf_image.h"

namespace spillway {

/// Returns whether the driver links `module` directly. A forwarding driver may leave some of its
/// functions to such a library.
inline bool is_linked_by(const ElfImage& driver_image, const dl_phdr_info& module) {
  return driver_image.needs(ElfImage(module).soname()) || driver_image.needs(module.dlpi_name) ||
         driver_image.needs(file_name(module.dlpi_name));
}

/// Returns the address that the driver's own `cuGetProcAddress` gives for a call, or null. The
/// driver may have either version of that function.
inline void* real_address_of(const DriverLibrary& library, const char* name, int version,
                             cuuint64_t flags) {
  void* address = nullptr;
  if (library.calls.cuGetProcAddress(name, &address, version, flags) == missing_call) {
    library.calls.cuGetProcAddress_v2(name, &address, version, flags, nullptr);
  }
  return address;
}

}  // namespace spillway
