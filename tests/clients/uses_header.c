/* Uses spillway.h from plain C, with nothing of Spillway's on the link line. */
#include <spillway.h>
#include <stdio.h>

int main(void) {
  char start[8] = "unset";
  spillway_push_mode(SPILLWAY_MODE_PERSISTENT);
  const size_t length = spillway_report(SPILLWAY_SCOPE_PROCESS, start, sizeof start);
  spillway_pop_mode();
  printf("%d %zu %zu\n", length > sizeof start, strlen(start), spillway_trim());
  return spillway_pool_handle() != NULL;
}
