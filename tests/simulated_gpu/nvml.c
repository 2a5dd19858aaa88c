/* A stand-in for NVIDIA's NVML library, for the real pynvml to load.
 *
 * The machine is described by the file that $FAKE_NVML names, which is read at every call:
 *
 *   init ERROR DELAY_MS
 *   gpu ID TOTAL RESERVE HANDLE_ERROR MEMORY_ERROR LIST_ERROR LIST_CPU_US
 *   process ID PID BYTES SHOWN [OWNER]
 *
 * SHOWN is 1 in full, 2 without its size, 0 not at all, or 3 only as a client of the Multi-Process
 * Service. A line with an OWNER, which is a real process id, counts while that process lives.
 * A whole GPU's ID is its index. MIG instance i of GPU g has the ID 100 * (g + 1) + i.
 * A GPU's name is $FAKE_MODEL if that is set. With $FAKE_NVML_GARBLED set, it is not UTF-8.
 * Each call's name is appended to the file that $FAKE_NVML_CALLS names, if that is set.
 */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION };
enum { NOT_FOUND = 6, INSUFFICIENT_SIZE };
enum { MOST = 64, MIG_SLOTS = 7 };

typedef unsigned long long u64;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory2;
typedef struct { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; } Process;
typedef struct {
    int found, whole_gpus, instances, init_error, init_delay_ms;
    int handle_error, memory_error, list_error, list_cpu_us;
    u64 total, used, reserve;
    unsigned count, client_count;
    Process processes[MOST], clients[MOST];
} View;

static int sessions;

static View look(const char *call, int wanted) {
    View view = {0};
    char line[256];
    const char *log = getenv("FAKE_NVML_CALLS");
    FILE *file = log ? fopen(log, "a") : NULL;
    if (file) {
        fprintf(file, "%s %d\n", call, wanted);
        fclose(file);
    }
    file = fopen(getenv("FAKE_NVML"), "r");
    while (fgets(line, sizeof line, file)) {
        int id, shown, owner = 0;
        unsigned pid;
        u64 bytes;
        sscanf(line, "init %d %d", &view.init_error, &view.init_delay_ms);
        if (sscanf(line, "gpu %d", &id) == 1) {
            view.whole_gpus += id < 100;
            view.instances += id / 100 == wanted + 1;
            if (id == wanted)
                view.found = sscanf(line, "gpu %*d %llu %llu %d %d %d %d", &view.total, &view.used,
                                    &view.handle_error, &view.memory_error, &view.list_error,
                                    &view.list_cpu_us);
            if (id == wanted) view.reserve = view.used;
        } else if (sscanf(line, "process %d %u %llu %d %d", &id, &pid, &bytes, &shown, &owner) >= 4 &&
                   id == wanted && !(owner && kill(owner, 0))) {
            view.used += bytes;
            if (shown == 3 && view.client_count < MOST)
                view.clients[view.client_count++] = (Process){pid, bytes, ~0U, ~0U};
            else if (shown && view.count < MOST)
                view.processes[view.count++] = (Process){pid, shown == 1 ? bytes : ~0ULL, ~0U, ~0U};
        }
    }
    fclose(file);
    return view;
}

static int id_of(void *handle) { return (int)(intptr_t)handle - 1; }

static int open_device(const char *call, int id, int if_missing, void **handle) {
    View view = look(call, id);
    *handle = (void *)(intptr_t)(id + 1);
    return !sessions ? UNINITIALIZED : view.found ? view.handle_error : if_missing;
}

static long cpu_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

int nvmlInitWithFlags(unsigned flags) {
    View view = look("init", -1);
    usleep(view.init_delay_ms * 1000);
    sessions += !view.init_error;
    return view.init_error;
}

int nvmlShutdown(void) {
    look("shutdown", -1);
    return sessions ? (sessions--, OK) : UNINITIALIZED;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = look("count", -1).whole_gpus;
    return sessions ? OK : UNINITIALIZED;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
    return open_device("handle", index, INVALID_ARGUMENT, handle);
}

int nvmlDeviceGetMigDeviceHandleByIndex(void *parent, unsigned index, void **handle) {
    return open_device("instance", 100 * (id_of(parent) + 1) + index, NOT_FOUND, handle);
}

int nvmlDeviceGetMigMode(void *handle, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return look("mig", id_of(handle)).instances ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(void *handle, unsigned *count) {
    *count = MIG_SLOTS;
    return OK;
}

int nvmlDeviceGetName(void *handle, char *text, unsigned size) {
    snprintf(text, size, "NVIDIA Stand-in%s", id_of(handle) < 100 ? "" : " MIG 1g.10gb");
    if (getenv("FAKE_MODEL")) snprintf(text, size, "%s", getenv("FAKE_MODEL"));
    if (getenv("FAKE_NVML_GARBLED")) text[0] = (char)0xf8;
    return OK;
}

int nvmlDeviceGetUUID(void *handle, char *text, unsigned size) {
    int id = id_of(handle);
    snprintf(text, size, "%s-5e1f7a3c-9b2d-4c6e-8f10-%012d", id < 100 ? "GPU" : "MIG", id);
    return OK;
}

int nvmlDeviceGetMemoryInfo(void *handle, Memory *memory) {
    View view = look("memory", id_of(handle));
    *memory = (Memory){view.total, view.total - view.used, view.used};
    return !sessions ? UNINITIALIZED : view.instances ? NO_PERMISSION : view.memory_error;
}

int nvmlDeviceGetMemoryInfo_v2(void *handle, Memory2 *memory) {
    View view = look("reserve", id_of(handle));
    *memory = (Memory2){memory->version, view.total, view.reserve, view.total - view.used,
                        view.used - view.reserve};
    return !sessions ? UNINITIALIZED : view.instances ? NO_PERMISSION : view.memory_error;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, Process *processes) {
    View view = look(processes ? "fill" : "list", id_of(handle));
    unsigned room = *count;
    for (long until = cpu_us() + view.list_cpu_us; cpu_us() < until;) {}
    if (!sessions) return UNINITIALIZED;
    if (view.instances) return NO_PERMISSION;
    if (view.list_error) return view.list_error;
    *count = view.count;
    if (view.count > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < view.count; i++) processes[i] = view.processes[i];
    return OK;
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(void *handle, unsigned *count, Process *processes) {
    View view = look("clients", id_of(handle));
    unsigned room = *count;
    *count = view.client_count;
    if (view.client_count > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < view.client_count; i++) processes[i] = view.clients[i];
    return OK;
}

/* What PyTorch itself asks while it composes an out-of-memory message. */
typedef struct { unsigned pid; u64 bytes; } FirstProcess;

int nvmlDeviceGetComputeRunningProcesses(void *handle, unsigned *count, FirstProcess *processes) {
    View view = look("first", id_of(handle));
    unsigned room = *count;
    if (getenv("FAKE_MIG")) return NO_PERMISSION;
    *count = view.count;
    if (view.count > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < view.count; i++)
        processes[i] = (FirstProcess){view.processes[i].pid, view.processes[i].bytes};
    return OK;
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

/* A simulated GPU's bus is its ID. */
int nvmlDeviceGetHandleByPciBusId_v2(char *id, void **handle) {
    int bus = 0;
    sscanf(id, "%*x:%x", &bus);
    return open_device("bus", bus, NOT_FOUND, handle);
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = 13000; return OK; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV(void) { return NOT_SUPPORTED; }
