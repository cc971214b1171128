"""For ten seconds it computes on the host that is named, or only prints if told "slowly". It sleeps on any other."""

import os
import sys
import time

until = time.monotonic() + 10
if os.uname().nodename != sys.argv[1]:
    time.sleep(10)
while time.monotonic() < until:
    if "slowly" in sys.argv:
        print("a step", flush=True)
        time.sleep(0.3)
print("done")
