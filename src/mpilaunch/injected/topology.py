"""Prints what hwloc 2 finds, as JSON: topology.py LIBRARY. It is a process of its own since hwloc can hang."""

import ctypes
import json
import sys
from ctypes import POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p

PACKAGE, CORE, PU, NUMA, OS_DEVICE = 1, 2, 3, 13, 16
KINDS = {1: "gpu", 2: "nic", 3: "nic", 5: "gpu"}  # of hwloc_obj_osdev_type_t
KEEP_IMPORTANT = 3


class Object(ctypes.Structure):
    """The start of struct hwloc_obj, which is the same in all of 2.x."""


Object._fields_ = [
    *(("type", c_int), ("subtype", c_char_p), ("os_index", c_uint), ("name", c_char_p), ("memory", c_uint64)),
    *(("attr", POINTER(c_int)), ("depth", c_int), ("logical_index", c_uint), ("cousins", c_void_p * 2)),
    *(("parent", POINTER(Object)), ("sibling_rank", c_uint), ("siblings", c_void_p * 2), ("arity", c_uint)),
    *(("children", c_void_p * 3), ("symmetric", c_int), ("memory_arity", c_uint), ("memory_child", c_void_p)),
    *(("io_arity", c_uint), ("io_child", c_void_p), ("misc_arity", c_uint), ("misc_child", c_void_p)),
    *(("cpuset", c_void_p), ("complete_cpuset", c_void_p), ("nodeset", c_void_p)),
]


def main(path: str) -> None:
    hwloc = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)  # its plugins need its symbols
    if hwloc.hwloc_get_api_version() >> 16 != 2:
        return
    hwloc.hwloc_get_obj_by_depth.restype = POINTER(Object)
    hwloc.hwloc_bitmap_alloc.restype = c_void_p
    topology = c_void_p()
    hwloc.hwloc_topology_init(ctypes.byref(topology))
    hwloc.hwloc_topology_set_io_types_filter(topology, KEEP_IMPORTANT)
    if hwloc.hwloc_topology_load(topology):
        return

    def every(kind: int) -> "list[Object]":
        depth = hwloc.hwloc_get_type_depth(topology, kind)
        count = hwloc.hwloc_get_nbobjs_by_depth(topology, depth)
        return [hwloc.hwloc_get_obj_by_depth(topology, depth, index).contents for index in range(count)]

    def listed(bitmap: int) -> str:
        text = ctypes.create_string_buffer(2**16)
        hwloc.hwloc_bitmap_list_snprintf(text, ctypes.c_size_t(len(text)), c_void_p(bitmap))
        return text.value.decode()

    # One card can show under several names, such as cuda0 and nvml0.
    cards: dict[tuple[str, int], dict[str, str]] = {}
    for device in every(OS_DEVICE):
        kind, near = KINDS.get(device.attr[0]), device
        while not near.cpuset:
            near = near.parent.contents
        if kind:
            on_pci = near is not device and not device.parent.contents.cpuset
            key = (kind, ctypes.addressof(device.parent.contents if on_pci else device))
            card = cards.setdefault(
                key, {"kind": kind, "name": "", "cpus": listed(near.cpuset), "numa": listed(near.nodeset)}
            )
            card["name"] = (card["name"] + "/" + (device.name or b"?").decode(errors="replace")).lstrip("/")
    binding = hwloc.hwloc_bitmap_alloc()
    hwloc.hwloc_get_cpubind(topology, c_void_p(binding), 1)
    counts = [len(every(kind)) for kind in (PACKAGE, NUMA, CORE, PU)]
    print(
        "\nmpilaunch-probe", json.dumps({"counts": counts, "binding": listed(binding), "devices": list(cards.values())})
    )


if __name__ == "__main__":
    main(sys.argv[1])
