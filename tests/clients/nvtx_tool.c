/* Another tool for NVTX, as Nsight is. It prints each range that is pushed. */
#include <stdint.h>
#include <stdio.h>

struct Callbacks {
  size_t size;
  int (*function_table)(int module, void**** table, unsigned* last);
};

static int push(const char* name) { return puts(name); }

int InitializeInjectionNvtx2(const void* (*export_table)(uint32_t id)) {
  enum { callbacks_id = 1, core_module = 1, range_push_a = 9 };
  const struct Callbacks* callbacks = export_table(callbacks_id);
  void*** table = NULL;
  unsigned last = 0;
  if (!callbacks->function_table(core_module, &table, &last)) return 0;
  *table[range_push_a] = (void*)push;
  return 1;
}
