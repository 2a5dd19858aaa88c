/* The wall clock jumps a year back or forth, twice a second. Only root could set the real one. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    if (clock == CLOCK_REALTIME) now->tv_sec += now->tv_nsec < 500000000 ? 31536000 : 0;
    return result;
}
