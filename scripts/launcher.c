/* Installed as bin/spillway. It notes which signals are ignored, and starts the command in Python.
   Python ignores SIGPIPE and SIGXFSZ before any script runs, and `spillway run` has to hand its
   program what it inherited itself.

   launcher.py is appended to this program as a zip archive, so Python can run the same file. */
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

static int is_ignored(int number) {
  struct sigaction action;
  return sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
}

int main(int count, char** arguments) {
  char self[PATH_MAX];
  char from_pip[PATH_MAX + sizeof "-python"];
  char ignored[64];
  char** words = calloc((size_t)count + 3, sizeof *words);
  if (words == NULL || realpath((const char*)getauxval(AT_EXECFN), self) == NULL) {
    perror("spillway: can't start");
    free(words);
    return 1;
  }
  snprintf(from_pip, sizeof from_pip, "%s-python", self);
  snprintf(ignored, sizeof ignored, "--ignored-signals=%s,%s", is_ignored(SIGPIPE) ? "SIGPIPE" : "",
           is_ignored(SIGXFSZ) ? "SIGXFSZ" : "");
  words[2] = ignored;
  memcpy(words + 3, arguments + 1, (size_t)count * sizeof *words);

  /* pip writes a script beside us that names the Python which it has installed into. */
  words[1] = from_pip;
  execv(from_pip, words + 1);
  if (access(from_pip, F_OK) != 0) {
    words[0] = "python3";
    words[1] = self;
    execvp(words[0], words);
  }
  fprintf(stderr, "spillway: can't start Python 3: %s\n", strerror(errno));
  free(words);
  return 127;
}
