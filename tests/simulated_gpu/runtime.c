/* A CUDA runtime that computes nothing. What is not here is a stub that succeeds. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef unsigned long long u64;
enum { OK, OUT_OF_MEMORY = 2, CAPTURE_INVALIDATED = 901 };
enum { DEVICE_TO_HOST = 2, MOST_DEVICES = 16, MOST_PINNED = 10000 };

extern __thread int fake_device;
extern int fake_is_capturing, fake_capture_is_spoilt;
int fake_open_context(int), fake_unsafe_call(void);
u64 fake_give_back(u64);
int cuMemAlloc_v2(u64 *, u64), cuMemFree_v2(u64), cuMemGetInfo_v2(u64 *, u64 *);
int cuDeviceGetCount(int *), cuDeviceGetUuid_v2(char *, int), cuDeviceTotalMem_v2(u64 *, int);
int cuThreadExchangeStreamCaptureMode(int *);

static __thread int last_error;
static u64 next_handle = 0x1000;

static int checked(int error) { return error ? last_error = error : OK; }
static int new_handle(u64 *handle) { *handle = __atomic_add_fetch(&next_handle, 16, __ATOMIC_RELAXED); return OK; }

int cudaGetLastError() { int error = last_error; last_error = OK; return error; }
const char *cudaGetErrorString(int error) { return error == OUT_OF_MEMORY ? "out of memory" : "simulated"; }
const char *cudaGetErrorName(int error) { return error == OUT_OF_MEMORY ? "cudaErrorMemoryAllocation" : "simulated"; }

/* Devices */

int cudaGetDeviceCount(int *count) { return checked(cuDeviceGetCount(count)); }
int cudaGetDevice(int *device) { *device = fake_device; return OK; }
int cudaSetDevice(int device) { return checked(fake_open_context(fake_device = device)); }
int cudaDriverGetVersion(int *version) { *version = 13000; return OK; }
int cudaRuntimeGetVersion(int *version) { *version = 13000; return OK; }
int cudaDeviceGetAttribute(int *value) { *value = 1024; return OK; }
int cudaDeviceGetPCIBusId(char *id) { strcpy(id, "0000:00:00.0"); return OK; }
int cudaDeviceCanAccessPeer(int *can) { *can = 0; return OK; }

/* By the offsets of cudaDeviceProp, which in CUDA 12 has more fields from 384 on. */
static int describe(char *properties, int device, int processors_at, int integrated_at, int bus_at) {
    for (int at = 296; at < 900; at += 4) *(int *)(properties + at) = 1024;
    memset(properties, 0, 296);
    strcpy(properties, getenv("FAKE_MODEL") ?: "Simulated H100");
    cuDeviceGetUuid_v2(properties + 256, device);
    cuDeviceTotalMem_v2((u64 *)(properties + 288), device);
    *(u64 *)(properties + 296) = 49152;
    *(int *)(properties + 308) = 32;
    *(int *)(properties + 336) = 2147483647;
    *(int *)(properties + 340) = *(int *)(properties + 344) = 65535;
    *(int *)(properties + 360) = 9;
    *(int *)(properties + 364) = 0;
    *(int *)(properties + processors_at) = 132;
    *(int *)(properties + integrated_at) = getenv("FAKE_INTEGRATED") != 0;
    *(int *)(properties + bus_at) = properties[256 + 15];
    return OK;
}

int cudaGetDeviceProperties(char *properties, int device) { return describe(properties, device, 384, 388, 568); }
int cudaGetDeviceProperties_v2(char *properties, int device) { return describe(properties, device, 388, 396, 584); }

static int succeed() { return OK; }

int cudaGetDriverEntryPointByVersion(const char *name, void **entry, unsigned version, u64 flags, int *found) {
    *entry = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name) ?: succeed;
    if (found) *found = 0;
    return OK;
}

int cudaGetDriverEntryPoint(const char *name, void **entry, u64 flags, int *found) {
    return cudaGetDriverEntryPointByVersion(name, entry, 0, flags, found);
}

/* The device's memory */

int cudaMalloc(u64 *address, u64 size) { return checked(fake_unsafe_call() ?: cuMemAlloc_v2(address, size)); }
int cudaFree(u64 address) { return checked(fake_open_context(fake_device) ?: cuMemFree_v2(address)); }
int cudaMemGetInfo(u64 *free_bytes, u64 *total_bytes) { return checked(cuMemGetInfo_v2(free_bytes, total_bytes)); }
int cudaMemcpyAsync(void *to, void *from, u64 size, int kind) { if (kind == DEVICE_TO_HOST) memset(to, 0, size); return OK; }

/* The driver's own pools, which here keep nothing that is freed. */

enum { RESERVED_NOW = 5, RESERVED_HIGH, USED_NOW, USED_HIGH };
static struct Pool { u64 now, high; } pools[MOST_DEVICES];

int cudaDeviceGetDefaultMemPool(struct Pool **pool, int device) { *pool = pools + device; return OK; }
int cudaFreeAsync(u64 address) { pools[fake_device].now -= fake_give_back(address); return OK; }

int cudaMallocAsync(u64 *address, u64 size) {
    struct Pool *pool = pools + fake_device;
    int error = cuMemAlloc_v2(address, size);
    if (!error && (pool->now += size) > pool->high) pool->high = pool->now;
    return checked(error);
}

int cudaMemPoolGetAttribute(struct Pool *pool, int attribute, u64 *value) {
    *value = attribute == RESERVED_HIGH || attribute == USED_HIGH ? pool->high : pool->now;
    return checked(fake_unsafe_call());
}

int cudaMemPoolSetAttribute(struct Pool *pool, int attribute) {
    if (attribute == USED_HIGH) pool->high = pool->now;
    return OK;
}

/* Pinned memory, which is resident at once. */

static struct { char *start; u64 size; } pinned[MOST_PINNED];
static int pinned_count;

int cudaHostAlloc(void **address, u64 size) {
    if (getenv("FAKE_NO_PIN")) return checked(OUT_OF_MEMORY);
    *address = mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (*address == MAP_FAILED) return checked(OUT_OF_MEMORY);
    pinned[__atomic_fetch_add(&pinned_count, 1, __ATOMIC_RELAXED)] = (typeof(*pinned)){*address, size};
    return checked(fake_open_context(fake_device));
}

int cudaFreeHost(char *address) {
    for (int i = 0; i < pinned_count; i++)
        if (pinned[i].start == address) {
            munmap(address, pinned[i].size);
            pinned[i].start = 0;
        }
    return OK;
}

int cudaPointerGetAttributes(int *type, char *address) {
    *type = 0;
    for (int i = 0; i < pinned_count; i++)
        *type |= pinned[i].start && pinned[i].start <= address && address < pinned[i].start + pinned[i].size;
    return OK;
}

/* Streams, and the capture of one graph at a time */

static u64 captured_stream, capture_id;

int cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0; *most = -5; return OK; }
int cudaStreamCreateWithPriority(u64 *stream) { return new_handle(stream); }
int cudaEventCreateWithFlags(u64 *event) { return new_handle(event); }
int cudaThreadExchangeStreamCaptureMode(int *mode) { return cuThreadExchangeStreamCaptureMode(mode); }
int cudaStreamIsCapturing(u64 stream, int *status) { *status = fake_is_capturing && stream == captured_stream; return OK; }
int cudaGraphGetNodes(u64 graph, void *nodes, u64 *count) { *count = 1; return OK; }
int cudaGraphInstantiateWithFlags(u64 *executable) { return new_handle(executable); }

int cudaStreamBeginCapture(u64 stream) {
    captured_stream = stream;
    fake_capture_is_spoilt = 0;
    fake_is_capturing = 1;
    return new_handle(&capture_id);
}

int cudaStreamGetCaptureInfo(u64 stream, int *status, u64 *id) {
    if (id) *id = capture_id;
    return cudaStreamIsCapturing(stream, status);
}

int cudaStreamGetCaptureInfo_v2(u64 stream, int *status, u64 *id) { return cudaStreamGetCaptureInfo(stream, status, id); }

int cudaStreamEndCapture(u64 stream, u64 *graph) {
    fake_is_capturing = 0;
    return checked(fake_capture_is_spoilt ? CAPTURE_INVALIDATED : new_handle(graph));
}

/* Kernels. Their launchers size the grid by these answers. */

void **__cudaRegisterFatBinary() { static void *handle; return &handle; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 1; return OK; }

int cudaFuncGetAttributes(int *attributes) {
    int answers[] = {[6] = 1024, [7] = 32, [8] = 90, [9] = 90};
    memcpy(attributes, answers, sizeof answers);
    return OK;
}
