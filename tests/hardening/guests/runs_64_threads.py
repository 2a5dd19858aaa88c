import sys
import threading
import time

import stormlog

totals = [0] * 64


def work(index):
    for number in range(int(float(sys.argv[1]) * 20)):
        with stormlog.phase(f"thread {index % 4}"):
            totals[index] += len(bytearray(2**16 + number))
            stormlog.step()
            time.sleep(0.05)


threads = [threading.Thread(target=work, args=(index,)) for index in range(64)]
for thread in threads:
    thread.start()
for thread in threading.enumerate():
    if thread is not threading.current_thread():
        thread.join()
print(sum(totals), threading.active_count(), "done")
