// A library that calls the driver for a test. Copies of it get the names of libraries that Spillway
// looks for on the stack.
#include <cstddef>

using Call = int (*)(void* answer, std::size_t size, void* more, unsigned long long flags);

extern "C" __attribute__((visibility("default"))) int call_from_here(Call call, void* answer,
                                                                     std::size_t size, void* more) {
  const volatile int result = call(answer, size, more, 0);  // A jump would leave no frame.
  return result;
}
