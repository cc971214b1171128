"""Reports each signal that it receives, until it gets the last real-time one."""

import os
import signal

ALL = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
signal.pthread_sigmask(signal.SIG_BLOCK, ALL)
os.write(1, f"listening {os.getpid()}\n".encode())
while (number := signal.sigwait(ALL)) != signal.SIGRTMAX:
    os.write(1, f"got {int(number)}\n".encode())
os._exit(7)
