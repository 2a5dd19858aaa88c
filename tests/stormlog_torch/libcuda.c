/* The one function of CUDA's driver that Stormlog calls. A thread starts in global mode, 0. */
static _Thread_local int current;

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int previous = current;
    current = *mode;
    *mode = previous;
    return 0;
}

int capture_mode(void) { return current; }
