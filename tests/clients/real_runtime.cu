// An ordinary CUDA program, for NVIDIA's own runtime and driver. It needs no GPU: the runtime looks
// up the driver's calls before it finds that there is none.
//
// After one `cudaMalloc` it searches the runtime's data for the addresses that the runtime was
// given, and prints the file that each one lies in. A library's path as the argument stands in for
// the runtime that was linked.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <link.h>

#include <cstdio>
#include <cstring>
#include <initializer_list>

namespace {

struct Search {
  ElfW(Addr) runtime_code;
  const char* symbol;
};

void print_if_found(const void* word, const char* symbol) {
  Dl_info info;
  if (dladdr(word, &info) != 0 && info.dli_saddr == word && info.dli_sname != nullptr &&
      std::strcmp(info.dli_sname, symbol) == 0) {
    std::printf("%s %s\n", symbol, info.dli_fname);
  }
}

int search_object(dl_phdr_info* object, size_t /*size*/, void* argument) {
  const Search& search = *static_cast<Search*>(argument);
  bool is_runtime = false;
  for (int at = 0; at < object->dlpi_phnum; ++at) {
    const ElfW(Phdr)& segment = object->dlpi_phdr[at];
    is_runtime |= search.runtime_code - (object->dlpi_addr + segment.p_vaddr) < segment.p_memsz;
  }
  for (int at = 0; is_runtime && at < object->dlpi_phnum; ++at) {
    const ElfW(Phdr)& segment = object->dlpi_phdr[at];
    if (segment.p_type != PT_LOAD || (segment.p_flags & PF_W) == 0) continue;
    const auto* words = reinterpret_cast<void* const*>(object->dlpi_addr + segment.p_vaddr);
    for (size_t word = 0; word < segment.p_memsz / sizeof *words; ++word) {
      print_if_found(words[word], search.symbol);
    }
  }
  return is_runtime;
}

}  // namespace

int main(int argc, char** argv) {
  cudaError_t (*allocate)(void**, size_t) = cudaMalloc;
  if (argc > 1) {
    void* runtime = dlopen(argv[1], RTLD_NOW);
    if (runtime == nullptr) return std::fprintf(stderr, "%s\n", dlerror());
    allocate = reinterpret_cast<decltype(allocate)>(dlsym(runtime, "cudaMalloc"));
  }
  // A runtime that finds no GPU closes the driver, and its symbols would then have no names.
  if (dlopen("libcuda.so.1", RTLD_NOW) == nullptr) return std::fprintf(stderr, "%s\n", dlerror());

  void* pointer = nullptr;
  allocate(&pointer, 1000);
  for (const char* symbol : {"cuMemAlloc_v2", "cuMemAllocPitch_v2", "cuMemFree_v2"}) {
    Search search{reinterpret_cast<ElfW(Addr)>(allocate), symbol};
    dl_iterate_phdr(search_object, &search);
  }
}
