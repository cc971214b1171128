"""Signed return addresses, with the real libdw on an invented stack. No ARM64 machine is needed, or has been used."""

from harness import run, write
from sandbox import STACKS

# As ARM64's prologue leaves it: the return address, register 30, is signed (0x2d) and lies on the stack.
FUNCTIONS = """.text
.globl inner, outer
.type inner, %function
.type outer, %function
inner:
    .cfi_startproc simple
    .cfi_return_column 30
    .cfi_def_cfa 31, 16
    .cfi_escape 0x2d
    .cfi_offset 30, -8
    .skip 16
    .cfi_endproc
.size inner, 16
outer:
    .cfi_startproc simple
    .cfi_return_column 30
    .cfi_undefined 30
    .skip 16
    .cfi_endproc
.size outer, 16
"""
UNWIND = """import base64, ctypes, mmap, os, sys
from mpilaunch.injected import unwind

code = ctypes.CDLL("./code.so")
inner, outer = (ctypes.cast(function, ctypes.c_void_p).value for function in (code.inner, code.outer))
base = next(int(line.split("-")[0], 16) for line in open("/proc/self/maps") if "code.so" in line)
image = bytearray(open("code.so", "rb").read())
image[18:20] = (183).to_bytes(2, "little")  # the header now says ARM64, which is all that libdw goes by
open("arm64.so", "wb").write(image)
libdw = unwind.load_libdw()
libdw.dwfl_linux_proc_report = lambda session, pid: libdw.dwfl_report_elf(
    session, b"arm64.so", b"arm64.so", -1, ctypes.c_uint64(base), False
)
stack = (bytes(8) + (outer + 8 | 0x2B << 48).to_bytes(8, "little")).ljust(mmap.PAGESIZE, b"\\0")
page = 16 * mmap.PAGESIZE
sample = {"stack": {page: base64.b64encode(stack)}, "registers": {31: page}, "program_counter": inner + 4}
for unwind.MACHINE in ("without the mask", "aarch64"):
    print(*(frame[0] or "?" for frame in unwind.native_frames(libdw, os.getpid(), sample, [])))
"""


def test_a_signed_return_address_is_followed():
    write("code.s", FUNCTIONS)
    write("check.py", UNWIND)
    run("gcc -shared -nostdlib code.s -o code.so").succeeds()
    lost, found = run(f"{STACKS}/product/bin/python check.py").succeeds().out.splitlines()
    assert lost.endswith("? inner") and found == "outer inner"
