"""Waits for a signal, takes that many seconds to save, and ends."""

import signal
import sys
import time

number = getattr(signal, f"SIG{sys.argv[1]}")
signal.pthread_sigmask(signal.SIG_BLOCK, [number])
print("ready", flush=True)
signal.sigwait([number])
time.sleep(float(sys.argv[2]) if sys.argv[2:] else 0)
print("saved", flush=True)
