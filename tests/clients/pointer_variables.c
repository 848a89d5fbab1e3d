/* Keeps the driver's calls in variables that have the driver's own names, as the loader cuew does.
 */
#include <dlfcn.h>

int (*cuInit)(unsigned);
int (*cuDevicePrimaryCtxRetain)(void**, int);
int (*cuCtxSetCurrent)(void*);
int (*cuMemAlloc_v2)(unsigned long long*, unsigned long);

#define LOAD(name) (*(void**)&(name) = dlsym(driver, #name))

int load_and_allocate(void) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* context = 0;
  unsigned long long pointer = 0;
  LOAD(cuInit), LOAD(cuDevicePrimaryCtxRetain), LOAD(cuCtxSetCurrent), LOAD(cuMemAlloc_v2);
  return cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
         cuMemAlloc_v2(&pointer, 1000);
}
