/* A CUDA driver that only keeps count of memory, in the file that nvml.c describes and reads. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

typedef unsigned long long u64;
#define MIB (1ULL << 20)
enum { OK, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE, CAPTURE_UNSUPPORTED = 900 };
enum { MOST_DEVICES = 16, MOST_BLOCKS = 200000, GLOBAL = 0, RELAXED = 2 };

static const u64 CONTEXT = 520 * MIB;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct { u64 address, size; int device; } blocks[MOST_BLOCKS];
static int block_count;
static u64 held[MOST_DEVICES], next_address = 0x500000000000ULL;
static __thread int capture_mode;
static volatile int is_freeing;
__thread int fake_device;
int fake_is_capturing, fake_capture_is_spoilt;

/* The GPU's ID in the machine's file, or -1 if CUDA_VISIBLE_DEVICES hides it. */
static int physical(int device) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!visible) return device;
    for (; device && visible; device--) visible = (visible = strchr(visible, ',')) ? visible + 1 : 0;
    return visible && *visible ? atoi(visible) : -1;
}

/* Change this process's share of a device, if there is room. Gives what is free and the total. */
static int account(int device, long long change, u64 *free_bytes, u64 *total_bytes) {
    const char *path = getenv("FAKE_NVML"), *alias = getenv("FAKE_PID");
    char line[256], name[4200];
    u64 total = 0, used = 0, size, reserve;
    int id, owner, wanted = physical(device);
    snprintf(name, sizeof name, "%s.lock", path);
    int lock = open(name, O_CREAT | O_RDWR | O_CLOEXEC, 0600);
    flock(lock, LOCK_EX);
    snprintf(name, sizeof name, "%s.draft", path);
    FILE *file = fopen(path, "r"), *draft = fopen(name, "w");
    while (fgets(line, sizeof line, file)) {
        owner = 0;
        if (sscanf(line, "gpu %d %llu %llu", &id, &size, &reserve) == 3 && id == wanted)
            total = size - reserve;
        if (sscanf(line, "process %d %*u %llu %*d %d", &id, &size, &owner) >= 2 && id == wanted) {
            if (owner == getpid() || (owner && kill(owner, 0))) continue;
            used += size;
        }
        fputs(line, draft);
    }
    int error = !total ? INVALID_DEVICE : used + held[device] + change > total ? OUT_OF_MEMORY : OK;
    if (!error) held[device] += change;
    fprintf(draft, "process %d %d %llu 1 %d\n", wanted, alias ? atoi(alias) : getpid(), held[device],
            getpid());
    fclose(file);
    fclose(draft);
    if (change && !error) rename(name, path);
    if (free_bytes) *free_bytes = total - used - held[device];
    if (total_bytes) *total_bytes = total;
    /* A fork may have a copy of the descriptor. */
    flock(lock, LOCK_UN);
    close(lock);
    return error;
}

int fake_open_context(int device) {
    pthread_mutex_lock(&mutex);
    int error = held[device] ? OK : account(device, CONTEXT, 0, 0);
    pthread_mutex_unlock(&mutex);
    return error;
}

/* As CUDA's manual has it: during a capture, only a relaxed thread may make an unsafe call. */
int fake_unsafe_call(void) {
    if (!fake_is_capturing || capture_mode == RELAXED) return OK;
    fake_capture_is_spoilt = 1;
    return CAPTURE_UNSUPPORTED;
}

int cuMemAddressReserve(u64 *address, u64 size) {
    *address = __atomic_fetch_add(&next_address, (size / (2 * MIB) + 2) * 2 * MIB, __ATOMIC_RELAXED);
    return OK;
}

int cuMemAlloc_v2(u64 *address, u64 size) {
    int error = fake_open_context(fake_device);
    if (error) return error;
    pthread_mutex_lock(&mutex);
    if (!(error = account(fake_device, size, 0, 0))) {
        cuMemAddressReserve(address, size);
        blocks[block_count++] = (typeof(*blocks)){*address, size, fake_device};
    }
    pthread_mutex_unlock(&mutex);
    return error;
}

/* Returns the block's size. */
u64 fake_give_back(u64 address) {
    u64 size = 0;
    pthread_mutex_lock(&mutex);
    for (int i = 0; i < block_count && !size; i++)
        if (blocks[i].address == address) {
            account(blocks[i].device, -(size = blocks[i].size), 0, 0);
            blocks[i] = blocks[--block_count];
        }
    pthread_mutex_unlock(&mutex);
    return size;
}

/* The real call waits for the device. A test can see that, and end the wait. */
int cuMemFree_v2(u64 address) {
    const char *seconds = getenv("FAKE_FREE_S");
    if (!fake_give_back(address) || !seconds) return OK;
    is_freeing = 1;
    for (int left_ms = 1000 * atof(seconds); left_ms > 0 && is_freeing; left_ms -= 5) usleep(5000);
    is_freeing = 0;
    return OK;
}

int fake_is_freeing(void) { return is_freeing; }
void fake_finish_freeing(void) { is_freeing = 0; }

/* Expandable segments take their pages with these. */
int cuMemCreate(u64 *handle, u64 size) { return cuMemAlloc_v2(handle, size); }
int cuMemRelease(u64 handle) { return cuMemFree_v2(handle); }

int cuMemGetInfo_v2(u64 *free_bytes, u64 *total_bytes) {
    return fake_open_context(fake_device) ?: account(fake_device, 0, free_bytes, total_bytes);
}

int cuDeviceTotalMem_v2(u64 *total_bytes, int device) { return account(device, 0, 0, total_bytes); }

int cuDeviceGetCount(int *count) {
    for (*count = 0; *count < MOST_DEVICES && account(*count, 0, 0, 0) != INVALID_DEVICE;) ++*count;
    return *count ? OK : NO_DEVICE;
}

int cuDeviceGet(int *device, int ordinal) { return account(*device = ordinal, 0, 0, 0); }

/* As in nvml.c, for the first ten. */
int cuDeviceGetUuid_v2(char *uuid, int device) {
    memcpy(uuid, "\x5e\x1f\x7a\x3c\x9b\x2d\x4c\x6e\x8f\x10\0\0\0\0\0\0", 16);
    uuid[15] = physical(device);
    return OK;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return OK;
}

int cuInit(unsigned flags) { return OK; }
int cuDevicePrimaryCtxRetain(u64 *context, int device) { *context = 16 + device; return fake_open_context(device); }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0; *active = held[device] > 0; return OK; }
int cuCtxGetCurrent(u64 *context) { *context = 16 + fake_device; return OK; }
int cuCtxSetCurrent(u64 context) { fake_device = context - 16; return OK; }
int cuDeviceGetAttribute(int *value) { *value = 0; return OK; }
