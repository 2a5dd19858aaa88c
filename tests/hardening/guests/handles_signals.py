import os
import signal
import sys
import time

got = []
names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGCHLD", "SIGALRM", "SIGPROF")
numbers = [getattr(signal, name) for name in names]
print([signal.getsignal(number) for number in numbers])
for number in numbers:
    signal.signal(number, lambda number, frame: got.append(number))
    os.kill(os.getpid(), number)
    time.sleep(float(sys.argv[1]) / 10)
signal.setitimer(signal.ITIMER_REAL, 0.2)
signal.pause()
# A thread that did not block this would take it, and the job would wait for ever.
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
os.kill(os.getpid(), signal.SIGUSR2)
time.sleep(0.2)
print(got, signal.sigwait([signal.SIGUSR2]), "done")
