"""The names that the history knows: which variables shape a launch, and how a transport shows."""

from __future__ import annotations

import re

# Lists of directories. A change in one is told as the entries that it has gained and lost.
SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
# A scheduler gives each job other devices, so only their number is compared.
DEVICE_LISTS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
MODULES_VARIABLE = "LOADEDMODULES"  # of both Lmod and Environment Modules

# How the names of the variables begin that tune communication. Open MPI's launchers set many parameters of their own,
# with other values in each run, so only the frameworks that users tune are listed.
_OPEN_MPI = "accelerator btl coll fbtl fcoll fs io mpi mtl opal_common opal_cuda osc pml smsc".split()
COMMUNICATION = (
    *(f"OMPI_MCA_{framework}" for framework in _OPEN_MPI),
    *"""NCCL_ RCCL_ TORCH_NCCL_ TORCH_DISTRIBUTED_ GLOO_ TP_SOCKET_ UCX_ UCC_ FI_ OFI_ PSM2_ PSM3_ HCOLL_ SHARP_
    NVSHMEM_ CCL_ I_MPI_ MPICH_ MPIR_CVAR_ MV2_ MVP_ HOROVOD_ PMIX_MCA_gds PMIX_MCA_psec SLURM_MPI_TYPE""".split(),
)
_OTHERS = (
    *"""OMP_ GOMP_ KMP_ MKL_ OPENBLAS_ NUMEXPR_ CUDA_ CUBLAS_ CUDNN_ NVIDIA_TF32_ HIP_ HSA_ MIOPEN_ PYTORCH_ TORCH_
    XLA_ JAX_ MPI4PY_ HWLOC_ MALLOC_ HDF5_USE_""".split(),
    # Terraform's variables begin with TF_ too, and hold credentials.
    *(f"TF_{topic}_" for topic in "CPP CUDNN DETERMINISTIC DISABLE ENABLE FORCE GPU NUM USE XLA".split()),
)
_WHOLE_NAMES = (*SEARCH_PATHS, *DEVICE_LISTS, "LD_PRELOAD", "PYTHONHOME", "PYTHONNOUSERSITE", "OPAL_PREFIX")
# Among those, the names that hold an address, a file or an identity which is another in each run or each rank.
_OF_ONE_RUN = re.compile(
    r"(?i:_(?:dir|directory|file|id|uuid|key|port|addr|address|rank)$)"
    r"|^(?:I_MPI_(?:INFO|PIN_(?:INFO|MAPPING|UNIT)|HYDRA_(?:UUID|TOPOLIB))|MPIR_CVAR_CH3_INTERFACE_HOSTNAME)"
    r"|^(?:JAX_COORDINATOR|HOROVOD_(?:HOSTNAME|GLOO_RENDEZVOUS)|HWLOC_XMLFILE|FI_PSM\d_UUID)"
)

# The files that a rank has mapped while it uses each transport.
TRANSPORTS = {
    "shared memory": rb"/(?:vader_segment|sm_segment|mpich_sh|ucx_shm|Intel_MPI_|nccl-|psm\d?_shm)",
    "verbs": rb"/dev/infiniband/uverbs",
    "Omni-Path": rb"/dev/hfi1",
    "Slingshot": rb"/dev/cxi",
    "XPMEM": rb"/dev/xpmem",
}
COMMUNICATION_SOFTWARE = re.compile(r"mpi|nccl|rccl|ucx|uc[cpst]$|gloo|fabric|verbs|pmi|psm|torch", re.IGNORECASE)
# Kernel modules whose `version` in /sys/module is that of a GPU's driver.
GPU_DRIVERS = ("nvidia", "amdgpu")
# A directory that has another name in each run: mktemp's, Python's, uv's, PyInstaller's, and our own.
TEMPORARY = re.compile(r"(?<=/)(?:tmp\.\w{10}|tmp[a-z\d_]{8}|\.tmp\w{6}|_MEI\w+|[0-9a-f]{12}(?:\.\w+)?)(?![^/:\s])")
# Interpreters other than Python, and how the names of their programs end.
INTERPRETERS = {"Rscript": (".R", ".r"), "julia": (".jl",), "java": (".jar",), "perl": (".pl",), "ruby": (".rb",)}
# Profile keys that say nothing of a launch, and those that change only what mpilaunch does about it.
UNRECORDED_KEYS = ("description", "extends", "version", "match.", "history.")
BYSTANDING_KEYS = ("watch.", "rules.", "cleanup.", "verify.")


def shapes_launch(variable: str) -> bool:
    is_known = variable.startswith((*COMMUNICATION, *_OTHERS))
    return variable in _WHOLE_NAMES or (is_known and not _OF_ONE_RUN.search(variable))
