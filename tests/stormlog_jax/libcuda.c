/* The two calls of the CUDA driver that name a GPU. There are three, and N's UUID ends in N. */
#include <string.h>

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return ordinal < 3 ? 0 : 101; /* CUDA_ERROR_INVALID_DEVICE */
}

int cuDeviceGetUuid_v2(char *uuid, int device) {
    memset(uuid, 0xab, 16);
    uuid[15] = (char)device;
    return 0;
}
