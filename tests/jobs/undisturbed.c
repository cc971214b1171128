/* Until the file "done" appears, the last rank makes system calls that a stop would cut short. The others wait. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/random.h>
#include <unistd.h>

enum { BYTES = 1 << 26 };

static int is_whole(const char *call) {
  static char buffer[BYTES];
  struct epoll_event event;
  if (!strcmp(call, "getrandom")) return getrandom(buffer, BYTES, 0) == BYTES;
  /* With "mixed" it may be seen running, and be asleep by the time it is stopped. */
  int is_mixed = !strcmp(call, "mixed");
  for (double end = MPI_Wtime() + 0.06 * is_mixed; MPI_Wtime() < end;) continue;
  int poller = epoll_create1(0), events = epoll_wait(poller, &event, 1, is_mixed ? 20 : 1000);
  return events == 0 && !close(poller);
}

int main(int argc, char **argv) {
  int rank, size;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  printf("ready %d %d\n", rank, getpid());
  fflush(stdout);
  for (double end = MPI_Wtime() + 4; rank == size - 1 && (MPI_Wtime() < end || access("done", F_OK));) {
    if (!is_whole(argv[1])) {
      perror("cut short");
      MPI_Abort(MPI_COMM_WORLD, 3);
    }
  }
  MPI_Barrier(MPI_COMM_WORLD);
  return MPI_Finalize();
}
