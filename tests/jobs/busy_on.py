"""For ten seconds it computes on the host that is named, and sleeps on any other."""

import os
import sys
import time

until = time.monotonic() + 10
if os.uname().nodename != sys.argv[1]:
    time.sleep(10)
while time.monotonic() < until:
    pass
print("done")
