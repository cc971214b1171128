"""How Open MPI's mpirun is told where ranks go, and where it then binds them."""

from __future__ import annotations

from mpilaunch.model.facts import Facts
from mpilaunch.model.start import Order, Policy, Unit
from mpilaunch.text import first

# Over ssh it forwards only its own variables. These say where a program's parts are, or tune its libraries.
_FORWARDED = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "VIRTUAL_ENV", "CONDA_PREFIX")
_FORWARDED_PREFIXES = tuple(
    """PYTHON MPI4PY_ OMP_ MKL_ OPENBLAS_ UCX_ UCC_ FI_ NCCL_ GLOO_ TORCH_ PYTORCH_ JAX_ XLA_ HDF5_ PETSC_ HF_
    WANDB_""".split()
)
_UNITS = {unit.value: unit for unit in Unit} | {"socket": Unit.PACKAGE, "slot": Unit.CORE, "node": Unit.CORE}
_UNDRAWN_OPTIONS = """cpu-list cpu-set cpus-per-proc cpus-per-rank rankfile rf rank-by rankby npersocket ppr
    bind-to-core bind-to-socket"""
_UNDRAWN_PARAMETERS = ("cpu_list", "cpu_set", "rank_file", "ranking_policy")


def options_for(order: Order, crowded_binding: str) -> list[str]:
    layout = order.layout
    words = ["-n", str(layout.ranks)]
    if not (layout.is_as_allocated or (layout.is_here and not (order.in_allocation or layout.may_exceed_cores))):
        words += ["--host", ",".join(f"{host}:{count}" for host, count in layout.counts.items())]
    if layout.exceeds_cpus or (layout.exceeds_tasks and order.in_allocation):
        words.append("--oversubscribe")
    elif layout.exceeds_tasks:
        words.append("--use-hwthread-cpus")
    bound_to = "none" if order.unbound else crowded_binding if layout.may_exceed_cores else ""
    if bound_to and order.may_bind and not any(name.endswith("_binding_policy") for name in order.environ):
        words += ["--bind-to", bound_to]
    # Version 4 forbids -x beside the user's own list.
    if not layout.is_here and "OMPI_MCA_mca_base_env_list" not in order.environ:
        for name in sorted(order.environ):
            if name in _FORWARDED or name.startswith(_FORWARDED_PREFIXES):
                words += ["-x", name]
    return words


def default_of_version_4(facts: Facts) -> Unit:
    return Unit.CORE if (facts.size or 0) <= 2 else Unit.NUMA


def default_of_version_5(facts: Facts) -> Unit:
    return Unit.CORE


def binding(facts: Facts, default: Unit) -> Policy:
    command = facts.command

    def chosen(options: str, parameter_ending: str) -> str:
        values = [parameter.value for name, parameter in facts.parameters.items() if name.endswith(parameter_ending)]
        return (command.value(*options.split()) or first(values)).lower()

    if other := command.option(*_UNDRAWN_OPTIONS.split()):
        return Policy(unknown=" ".join(other.words))
    for name in facts.parameters:
        if name.endswith(_UNDRAWN_PARAMETERS):
            return Policy(unknown=name)
    mapping, bound = chosen("map-by mapby", "_mapping_policy"), chosen("bind-to bindto", "_binding_policy")
    if command.option("use-hwthread-cpus") and default is Unit.CORE:
        default = Unit.THREAD
    spread_over = _UNITS.get(mapping.partition(":")[0] or default)
    bound_to = _UNITS.get(bound.partition(":")[0]) if bound else spread_over
    if not (spread_over and bound_to) or "=" in mapping:
        return Policy(unknown=f"the policy {mapping or bound}")
    # Unless it is told to, it does not bind more ranks than there are cores.
    cores = facts.node.cpus.cores if facts.node else 0
    if not bound and 0 < cores < (facts.local_size or 0) and not command.option("use-hwthread-cpus"):
        bound_to = Unit.NONE
    return Policy(spread_over, bound_to)
