# A forked worker reads its parent's list of records, which copies their pages one by one.
# expect: leak process=child cause=copy_on_write
import multiprocessing
import time

RECORDS = [bytes(400) + index.to_bytes(4, "big") for index in range(400_000)]


def read_all():
    for start in range(0, len(RECORDS), 1600):
        sum(map(len, RECORDS[start : start + 1600]))
        time.sleep(0.02)


worker = multiprocessing.get_context("fork").Process(target=read_all)
worker.start()
worker.join()
