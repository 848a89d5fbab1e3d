// A library that allocates while it is loaded, and frees in a destructor that runs after the
// preloaded library's own.
#include "tests/clients/thin_runtime.h"

namespace {

class Buffer {
 public:
  Buffer() noexcept { cuda_.check(cuda_.malloc(&pointer_, 5000)); }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { std::printf("freed: %d\n", cuda_.free(pointer_)); }

 private:
  ThinRuntime cuda_;
  CUdeviceptr pointer_ = 0;
};

const Buffer buffer;

}  // namespace
