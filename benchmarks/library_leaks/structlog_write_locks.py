# A global dictionary of locks keeps every file that a logger ever wrote to, here each task's log.
# After https://github.com/hynek/structlog/pull/807.
# expect: leak needs=structlog==25.5.0 holder=WRITE_LOCKS library=structlog
# fixed: structlog==26.1.0
import io
import time
import zlib

import structlog

PROMPT = "Summarize this support ticket. " * 250


def run_task(number):
    output = io.StringIO()  # blame
    logger = structlog.WriteLogger(output)  # blame
    log = structlog.wrap_logger(logger, processors=[structlog.processors.JSONRenderer()])
    for step in range(30):
        log.info("called the model", task=number, step=step, prompt=PROMPT)  # blame
    return zlib.crc32(output.getvalue().encode())  # blame


number, end = 0, time.monotonic() + 12
while time.monotonic() < end:
    run_task(number := number + 1)
    time.sleep(0.01)
