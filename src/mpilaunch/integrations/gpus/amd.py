"""AMD's GPUs. They are noticed, but not listed."""

from mpilaunch.integrations.gpus.base import GpuVendor


class Amd(GpuVendor):
    hardware = "AMD GPU"
    signs = (("/dev", "kfd"), ("/sys/module", "amdgpu"))
    visible_variable = "ROCR_VISIBLE_DEVICES"
