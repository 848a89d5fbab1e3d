// Calls that FFmpeg's loader insists on finding, and that the simulator doesn't model. They ignore
// their arguments, so this file does without cuda.h and its prototypes.

#define UNSUPPORTED(name)                                        \
  extern "C" __attribute__((visibility("default"))) int name() { \
    return 801; /* CUDA_ERROR_NOT_SUPPORTED */                   \
  }

UNSUPPORTED(cuCtxSetLimit)
UNSUPPORTED(cuDevicePrimaryCtxSetFlags)
UNSUPPORTED(cuStreamAddCallback)
UNSUPPORTED(cuLaunchKernel)
UNSUPPORTED(cuLinkCreate)
UNSUPPORTED(cuLinkAddData)
UNSUPPORTED(cuLinkComplete)
UNSUPPORTED(cuLinkDestroy)
UNSUPPORTED(cuModuleGetFunction)
UNSUPPORTED(cuModuleGetGlobal)
UNSUPPORTED(cuTexObjectCreate)
UNSUPPORTED(cuTexObjectDestroy)
UNSUPPORTED(cuGLGetDevices_v2)
UNSUPPORTED(cuGraphicsGLRegisterImage)
UNSUPPORTED(cuGraphicsUnregisterResource)
UNSUPPORTED(cuGraphicsMapResources)
UNSUPPORTED(cuGraphicsUnmapResources)
UNSUPPORTED(cuGraphicsSubResourceGetMappedArray)
UNSUPPORTED(cuGraphicsResourceGetMappedPointer_v2)
UNSUPPORTED(cuArrayCreate_v2)
UNSUPPORTED(cuArray3DCreate_v2)
UNSUPPORTED(cuArrayDestroy)
