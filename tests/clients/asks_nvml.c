/* A library that links NVML, and is bound to it as soon as it is loaded. */
int nvmlInit_v2(void);
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** device);
int nvmlDeviceGetMemoryInfo(void* device, unsigned long long* total_free_and_used);

int total_mebibytes(void) {
  void* device = 0;
  unsigned long long figures[3] = {0};
  if (nvmlInit_v2() || nvmlDeviceGetHandleByIndex_v2(0, &device) ||
      nvmlDeviceGetMemoryInfo(device, figures)) {
    return -1;
  }
  return (int)(figures[0] >> 20);
}
