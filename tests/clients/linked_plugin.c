/* A plugin that is linked with -lcuda, and can reach `cuMemFree` in every way that one might. With
   ALLOCATE_AT_LOAD set it also uses CUDA from its constructor, before anyone calls `dlsym`. */
#include <dlfcn.h>
#include <stdlib.h>

typedef int (*Free)(unsigned long long);
int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void** context, int device);
int cuCtxSetCurrent(void* context);
int cuMemAlloc_v2(unsigned long long* pointer, size_t size);
int cuMemFree_v2(unsigned long long pointer);
int cuMemFreeAsync(unsigned long long pointer, void* stream);

Free in_data = cuMemFree_v2;
static Free copied_at_load;

__attribute__((constructor)) static void load(void) {
  void* context = NULL;
  unsigned long long pointer = 0;
  copied_at_load = in_data;
  if (getenv("ALLOCATE_AT_LOAD") == NULL) return;
  if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
      cuMemAlloc_v2(&pointer, 1000)) {
    abort();
  }
}

int free_by_call(unsigned long long pointer) { return cuMemFree_v2(pointer); }
int free_by_lazy_call(unsigned long long pointer) { return cuMemFreeAsync(pointer, NULL); }
int free_by_data(unsigned long long pointer) { return in_data(pointer); }
int free_by_copy(unsigned long long pointer) { return copied_at_load(pointer); }

int free_by_dlsym(unsigned long long pointer) {
  return ((Free)dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemFree_v2"))(pointer);
}
