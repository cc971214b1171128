"""What only `doctor` looks at."""

from typing import NamedTuple


class Device(NamedTuple):
    kind: str  # gpu or nic
    name: str
    cpus: str
    numa: str


class Topology(NamedTuple):
    source: str
    packages: int
    numa_nodes: int
    cores: int
    threads: int
    binding: str
    devices: list[Device]
    hangs: bool = False  # hwloc did not finish
    culprit: str = ""  # the component without which it does


class Services(NamedTuple):
    has_gl_plugin: bool
    x_listeners: tuple[str, ...]
    exposed_daemons: dict[str, str]  # by scheduler, its daemon whose environment leaves hwloc's gl component on
    removes_ipc: bool
