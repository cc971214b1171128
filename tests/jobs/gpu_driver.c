/* Stands in for the GPU's driver, as libcuda.so.1: a thread spins in it until its "kernel" is over.
   `spin` is what NCCL's proxy does meanwhile. */
#include <sched.h>
#include <time.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

void cuStreamSynchronize(double seconds) {
    for (volatile double end = now() + seconds; now() < end;) continue;
}

void *spin(void *unused) {
    for (;;) sched_yield();
}
