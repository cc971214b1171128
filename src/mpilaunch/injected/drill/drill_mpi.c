/* Two ranks of MPI, with a planted fault. */
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

int main(int argc, char **argv) {
    static char library[MPI_MAX_LIBRARY_VERSION_STRING];
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    struct rlimit no_core = {0, 0};
    const char *fault = argv[1];
    int length, rank, number;

    if (strcmp(fault, "describe") == 0) {
        MPI_Get_library_version(library, &length);
        library[strcspn(library, ",\n\"\\")] = 0;
        printf("drill: {\"MPI\": \"%s\"}\n", library);
        return 0;
    }
    setrlimit(RLIMIT_CORE, &no_core);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (strcmp(fault, "crash") == 0) {
        sleep(2); /* The watch starts after the job, and cannot name a rank that has gone by then. */
    }
    MPI_Barrier(MPI_COMM_WORLD);
    puts("drill: planted");
    fflush(stdout);
    if (rank == 0) {
        MPI_Barrier(MPI_COMM_WORLD); /* deadlock: rank 0 */
    } else if (strcmp(fault, "deadlock") == 0) {
        MPI_Recv(&number, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); /* deadlock: rank 1 */
    } else if (strcmp(fault, "stuck") == 0) {
        pthread_mutex_lock(&lock);
        pthread_mutex_lock(&lock); /* stuck: rank 1 */
    } else {
        /* A crash leaves no line to find. An MPI's own handler might write a file. */
        signal(SIGSEGV, SIG_DFL);
        raise(SIGSEGV);
    }
    MPI_Finalize();
    return 0;
}
