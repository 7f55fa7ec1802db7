/* A pod's first process. Where the pod shares its process ids, it inherits and discards orphans. */
#include <signal.h>
#include <unistd.h>

static void leave(int number) { _exit(0); }

int main(void) {
  signal(SIGCHLD, SIG_IGN);
  signal(SIGTERM, leave);
  for (;;) pause();
}
