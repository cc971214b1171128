/* A Python extension module, as petsc4py's is: importing it starts MPI, unless it is built with -DIDLE.
   It declares the little that it needs of Python, whose headers may not be installed. */
#include <mpi.h>
#include <stdio.h>

void *PyModule_Create2(void *, int);

static struct {
    long references;
    void *type, *init;
    long index;
    void *copy;
    const char *name, *doc;
    long size;
    void *unused[5];
} definition = {.references = 1, .name = "extension", .size = -1};

void *INIT(void) {
    int rank, size, one = 1, sum;
    fclose(fopen("imported", "a"));
    MPI_Initialized(&sum);
#ifndef IDLE
    MPI_Init(0, 0);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    dprintf(1, "rank %d of %d sum %d\n", rank, size, sum);
    MPI_Finalize();
#endif
    return PyModule_Create2(&definition, 3);
}
