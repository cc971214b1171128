"""How many ranks `mpilaunch -n` starts, and on which nodes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from mpilaunch.errors import Error
from mpilaunch.integrations import launchers, schedulers
from mpilaunch.integrations.machine import is_this_host
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.request import Profile
from mpilaunch.model.start import Layout, Resources, Slots, Survey, Wanted
from mpilaunch.text import plural, short_host, shortened

_UNLIMITED = 2**31
_MOST_LISTED = 64  # an mpirun is told the hosts, since it may have been built without support for the scheduler


class _Offer(NamedTuple):
    """One node. A number that is unknown is 0."""

    host: str
    auto: int  # its part of `-n auto`
    tasks: int  # up to here, each rank has a core or a task of its own
    cpus: int  # and up to here, a hardware thread


def make(survey: Survey, profile: Profile) -> tuple[Layout, list[Finding]]:
    wanted, offers = survey.wanted, _offers(survey, profile)
    site = launchers.get(survey.site_launcher.name if survey.site_launcher else "")
    is_placed = bool(wanted.per_node) or not all(is_this_host(slots.host, survey.hostname) for slots in wanted.hosts)
    block = _block(wanted)
    if site.is_remote and not (survey.allocation or wanted.hosts):
        if not wanted.ranks:
            raise Error(f"-n auto: {site.title} has yet to allocate the nodes; give a number, or use an allocation")
        return Layout({}, is_here=False, is_placed=is_placed, block=block, unplaced=wanted), []
    if wanted.per_node:
        counts = _in_blocks(wanted.ranks or wanted.per_node * len(offers), wanted.per_node, offers)
    elif wanted.ranks:
        counts = _spread(wanted.ranks, offers)
    else:
        counts = _automatic(offers)
    used = [(offer, count) for offer, count in zip(offers, counts) if count]
    chosen = {offer.host: count for offer, count in used}
    layout = Layout(
        chosen,
        is_here=all(is_this_host(host, survey.hostname) for host in chosen),
        is_as_allocated=len(chosen) > _MOST_LISTED
        and chosen == {slots.host: slots.tasks for slots in survey.allocation},
        is_dictated=any(slots.tasks for slots in wanted.hosts) and len(set(chosen.values())) > 1,
        is_placed=is_placed,
        block=block,
        may_exceed_cores=any(slots.tasks for slots in wanted.hosts) and max(counts) > len(survey.here.cores),
        exceeds_tasks=any(0 < offer.tasks < count for offer, count in used),
        exceeds_cpus=any(0 < offer.cpus < count for offer, count in used),
        cpus_per_rank=min(offer.cpus // count for offer, count in used),
    )
    # An allocation may have been made with more tasks than CPUs.
    is_crowded = any(0 < offer.cpus < count and offer.tasks < count for offer, count in used)
    is_refused = is_crowded and not profile["mpi.oversubscribe"]
    return layout, [_too_many(used, offers, survey)] if is_refused else _too_few_gpus(layout, survey, profile)


def hosts_to_ask(survey: Survey) -> list[str]:
    """Those whose size decides something. A number of ranks that fits on this node is taken to fit on another."""
    wanted = survey.wanted
    others = [slots.host for slots in wanted.hosts if not slots.tasks and not is_this_host(slots.host, survey.hostname)]
    if survey.allocation or not others:
        return []
    per_node = wanted.per_node or math.ceil((wanted.ranks or _UNLIMITED) / len(wanted.hosts))
    return others if per_node > len(survey.here.cores) else []


def _block(wanted: Wanted) -> int:
    ranks, per_node = wanted.ranks or 0, wanted.per_node or 0
    return per_node if 0 < per_node < ranks and ranks % per_node else 0


def _counts_gpus(profile: Profile) -> bool:
    return bool(profile["launcher.auto"] == "gpus" or profile["gpus.one_per_rank"])


def _offers(survey: Survey, profile: Profile) -> list[_Offer]:
    counts_gpus = _counts_gpus(profile)
    if survey.allocation:
        return _allocated(survey, counts_gpus=counts_gpus)
    offers = []
    for host, given, _ in survey.wanted.hosts or [Slots(survey.hostname, 0, 0)]:
        found = survey.here if is_this_host(host, survey.hostname) else survey.elsewhere.get(host, Resources())
        cores, threads = len(found.cores), sum(len(core.cpus) for core in found.cores)
        usable = min(cores, max(1, int(found.quota))) if found.quota else cores
        auto = (_gpu_count(found, host, survey.wanted) if counts_gpus and not given else 0) or usable
        offers.append(_Offer(host, given, given, given) if given else _Offer(host, auto, cores, threads))
    return offers


def _allocated(survey: Survey, *, counts_gpus: bool) -> list[_Offer]:
    """Every node is taken to have as many GPUs as this one, if this is one of them."""
    own_names = (short_host(survey.hostname), schedulers.node_name(survey.environ))
    is_inside = any(short_host(slots.host) in own_names for slots in survey.allocation)
    is_by_gpus = counts_gpus and is_inside and not survey.has_chosen_tasks
    gpus = _gpu_count(survey.here, survey.hostname, survey.wanted) if is_by_gpus else 0
    offers = {short_host(host): _Offer(host, gpus or tasks, tasks, cpus) for host, tasks, cpus in survey.allocation}
    chosen = []
    for host, given, _ in survey.wanted.hosts:
        offer = offers.get(short_host(survey.hostname if is_this_host(host, survey.hostname) else host))
        if not offer:
            raise Error(f"--hosts: {host} is not in this allocation, which has {shortened(','.join(offers))}")
        chosen.append(
            offer._replace(auto=given, tasks=min(given, offer.tasks), cpus=min(given, offer.cpus)) if given else offer
        )
    if not any(slots.tasks for slots in survey.wanted.hosts):  # srun goes by this order, whatever it is told
        order = {offer.host: at for at, offer in enumerate(offers.values())}
        chosen.sort(key=lambda offer: order[offer.host])
    return chosen or list(offers.values())


def _gpu_count(found: Resources, host: str, wanted: Wanted) -> int:
    """A rank for each core would crowd a GPU that could not be counted."""
    if found.uncounted_gpu and not (wanted.ranks or wanted.per_node):
        raise Error(
            f"-n auto: {host} has the device of an {found.uncounted_gpu}, but nothing tells how many there are",
            "give the number yourself, as with -n 1; for a rank on each core, add --set launcher.auto=cores",
        )
    return len(found.gpus)


def _automatic(offers: Sequence[_Offer]) -> list[int]:
    if silent := [offer.host for offer in offers if not offer.auto]:
        hosts = shortened(",".join(silent))
        raise Error(
            f"-n auto: cannot count the cores of {hosts}: ssh fails, or mpilaunch is missing there",
            f"give the numbers yourself, as with --per-node 4 or --hosts {silent[0]}:4",
        )
    return [offer.auto for offer in offers]


def _in_blocks(ranks: int, per_node: int, offers: Sequence[_Offer]) -> list[int]:
    needed = math.ceil(ranks / per_node)
    if needed > len(offers):
        message = f"{ranks} ranks at {per_node} for each node need {needed} nodes, and this launch has {len(offers)}"
        fix = "raise --per-node, or use more nodes: an allocation, or --hosts"
        raise Error(*finding("not-enough-slots", Severity.ERROR, message, fix=fix).lines())
    return [min(per_node, ranks - at * per_node) for at in range(needed)]


def _spread(ranks: int, offers: Sequence[_Offer]) -> list[int]:
    """Evenly over all nodes, as srun does. No node is crowded while another has room."""
    counts = [0] * len(offers)
    # Each round fills the nodes up to a looser limit than the one before. A limit of 0 is unknown.
    rounds = zip(*((offer.auto, offer.tasks, offer.cpus, _UNLIMITED) for offer in offers))
    for known in rounds:
        limits = [limit or _UNLIMITED for limit in known]
        while ranks and (roomy := [at for at, count in enumerate(counts) if count < limits[at]]):
            share = max(1, ranks // len(roomy))
            for at in roomy:
                added = min(share, limits[at] - counts[at], ranks)
                counts[at] += added
                ranks -= added
    return counts


def _too_many(used: Sequence[tuple[_Offer, int]], offers: Sequence[_Offer], survey: Survey) -> Finding:
    ranks, available = sum(count for _, count in used), sum(offer.cpus for offer in offers)
    noun = "slot" if any(slots.tasks for slots in survey.wanted.hosts) else "CPU"
    if len(offers) > 1 and 0 < available < ranks and all(offer.cpus for offer in offers):
        whose = "the allocation has" if survey.allocation and not survey.wanted.hosts else "the hosts have"
        message = f"{ranks} ranks are asked for, and {whose} {plural(available, noun)} on {len(offers)} nodes"
    else:
        offer, count = next(pair for pair in used if 0 < pair[0].cpus < pair[1])
        where = " in this allocation" if survey.allocation else ""
        message = f"{count} ranks are asked for on {offer.host}, which has {plural(offer.cpus, noun)}{where}"
    if survey.wanted.ranks:
        fix = "ask for fewer, or use -n auto"
    else:
        fix = "lower --per-node" if survey.wanted.per_node else "get a CPU for each rank, or give -n a smaller number"
    fix += "; --set mpi.oversubscribe=true lets ranks share CPUs"
    return finding("not-enough-slots", Severity.ERROR, message, fix=fix)


def _too_few_gpus(layout: Layout, survey: Survey, profile: Profile) -> list[Finding]:
    """Ranks may share a GPU on purpose, so this is no refusal."""
    ranks = sum(count for host, count in layout.counts.items() if is_this_host(host, survey.hostname))
    gpus = len(survey.here.gpus)
    if not (_counts_gpus(profile) and 0 < gpus < ranks):
        return []
    message = f"{ranks} ranks are asked for on {survey.hostname}, where they see {plural(gpus, 'GPU')}"
    return [finding("gpu-visibility", Severity.WARNING, message, fix="use -n auto for one rank on each GPU")]
