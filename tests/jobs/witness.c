/* Says what a rank got: its arguments, its world and its transports. It exits with the status in its first argument. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int has_shared_memory(void) {
    char line[4096];
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (strstr(line, "_segment.") || strstr(line, "mpich_shm")) return 1;
    return 0;
}

int main(int argc, char **argv) {
    int rank, size, one = 1, sum;
    char host[256];
    static char line[4096];
    /* Open MPI then names its transports on stderr. These are set here so that they have no bearing on the plan. */
    setenv("OMPI_MCA_pml_base_verbose", "10", 1);
    setenv("OMPI_MCA_btl_base_verbose", "100", 1);
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    gethostname(host, sizeof host);
    setvbuf(stdout, line, _IOFBF, sizeof line); /* one write, so that ranks do not mix their lines */
    printf("witness: rank %d of %d sum %d on %s shm %d", rank, size, sum, host, size > 1 && has_shared_memory());
    printf(" given %s", getenv("GIVEN") ? getenv("GIVEN") : "");
    for (int at = 1; at < argc; at++) printf(" [%s]", argv[at]);
    printf("\n");
    fflush(stdout);
    MPI_Finalize();
    return atoi(argv[1]);
}
