// A program as people write them: buffers in containers, a template, NVTX's ranges and names.
#include <unistd.h>

#include <memory>
#include <vector>

#include "tests/clients/thin_runtime.h"

// These come after the runtime's header, which has to be the first to include cuda.h.
#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtCuda.h>

namespace {

constexpr size_t MiB = 1 << 20;
const ThinRuntime cuda;

class Field {
 public:
  [[gnu::noinline]] explicit Field(size_t bytes) { cuda.check(cuda.malloc(&pointer_, bytes)); }
  Field(Field&&) = delete;
  ~Field() { cuda.free(pointer_); }

 private:
  CUdeviceptr pointer_ = 0;
};

using Fields = std::vector<std::shared_ptr<Field>>;

[[gnu::noinline]] void load_weights(Fields& fields) {
  fields.push_back(std::make_shared<Field>(30 * MiB));  // site: load_weights
}

template <class Number>
[[gnu::noinline]] void add_halo(Fields& fields) {
  fields.push_back(std::make_shared<Field>(sizeof(Number) * MiB));  // site: add_halo
}

void use_a_named_stream() {
  CUstream stream = nullptr;
  CUdeviceptr pointer = 0;
  cuda.check(cuda.find<decltype(cuStreamCreate)>("cuStreamCreate")(&stream, 0));
  nvtxNameCuStreamA(stream, "0x first name, with a comma");
  cuda.check(cuda.find<decltype(cuMemAllocAsync)>("cuMemAllocAsync")(&pointer, 1000, stream));
  nvtxNameCuStreamA(stream, "halo exchange");
}

}  // namespace

int main() try {
  Fields fields;
  nvtxNameOsThreadA(gettid(), "solver \x1b[2J");
  nvtxRangePushA("set-up");
  nvtxRangePushW(L"Gewichte für <b>");
  load_weights(fields);
  nvtxRangePop();
  load_weights(fields);
  nvtxRangePop();

  nvtxDomainHandle_t domain = nvtxDomainCreateA("mesh");
  nvtxEventAttributes_t event{.version = NVTX_VERSION, .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE};
  event.messageType = NVTX_MESSAGE_TYPE_REGISTERED;
  event.message.registered = nvtxDomainRegisterStringA(domain, "halos");
  const nvtxRangeId_t halos = nvtxDomainRangeStartEx(domain, &event);
  add_halo<float>(fields);
  add_halo<double>(fields);
  nvtxDomainRangeEnd(domain, halos);
  use_a_named_stream();
} catch (const std::exception&) {
  return 1;
}
