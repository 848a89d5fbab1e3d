/* Defines the driver's names as stubs that load the driver at their first use, as TensorFlow and
   XLA do. Under the name libcuda.so.1, with DRIVER_BEHIND set, it is a forwarding driver instead:
   its symbols are its own, and its `cuGetProcAddress` answers with those of the library behind it.
 */
#include <dlfcn.h>
#include <stdlib.h>

static void* find(const char* name) {
  const char* behind = getenv("DRIVER_BEHIND");
  /* NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): the test names the library. */
  return dlsym(dlopen(behind != NULL ? behind : "libcuda.so.1", RTLD_NOW), name);
}

/* No call here has more than five parameters, and all are passed as integers. */
typedef int (*Call)(long, long, long, long, long);
#define STUB(name)                                   \
  int name(long a, long b, long c, long d, long e) { \
    static Call call;                                \
    if (call == NULL) call = (Call)find(#name);      \
    return call(a, b, c, d, e);                      \
  }

STUB(cuInit)
STUB(cuGetProcAddress)
STUB(cuDeviceGetAttribute)
STUB(cuDeviceTotalMem_v2)
STUB(cuDevicePrimaryCtxRetain)
STUB(cuCtxGetCurrent)
STUB(cuCtxSetCurrent)
STUB(cuCtxGetDevice)
STUB(cuCtxSynchronize)
STUB(cuMemGetInfo_v2)
STUB(cuMemAlloc_v2)
STUB(cuMemFree_v2)
STUB(cuMemcpyHtoD_v2)
STUB(cuMemcpyDtoH_v2)

/* The loader binds this call, as it does TensorFlow's own calls to its stubs. */
int start_cuda(void) { return cuInit(0, 0, 0, 0, 0); }
