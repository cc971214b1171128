"""What can be said of a job that died of a signal."""

from __future__ import annotations

import re
import signal
from resource import RLIM_INFINITY

from mpilaunch import units
from mpilaunch.explain import signals
from mpilaunch.facts.command import is_python
from mpilaunch.integrations.prefixes import is_shell
from mpilaunch.model.enums import Severity
from mpilaunch.model.exit_status import SIGNAL_BASE
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.plan import Plan
from mpilaunch.model.watch import Failure
from mpilaunch.system import cpus, files

_CODE_BYTES = 2**26
# How an x86-64 function takes a large frame. Other bytes can look the same, hence the context.
_FRAME_PATTERNS = (
    rb"\x48\x89\xe5.{0,24}?\x48\x81\xec(...[\x00-\x7f])",  # mov %rsp,%rbp; ... sub $SIZE,%rsp
    rb"\x48\x81\xec(...[\x00-\x7f])(?=.{0,8192}?\x48\x81\xc4\1)",  # sub $SIZE,%rsp; ... add $SIZE,%rsp
    rb"\x4c\x8d\x9c\x24(\x00..[\x80-\xff])\x48\x81\xec\x00\x10\x00\x00",  # lea -SIZE(%rsp),%r11; then page by page
)


def findings(facts: Facts, plan: Plan, status: int, first: Failure | None, *, is_explained: bool) -> list[Finding]:
    """A launcher names its ranks' signals itself, so for those only the stack limit and the processor are news."""
    statuses = (status, first.status if first else None)
    has_faulted = -signal.SIGSEGV in statuses or SIGNAL_BASE + signal.SIGSEGV in statuses
    # Some launchers exit with the signal's own number.
    may_have_faulted = has_faulted or (status == signal.SIGSEGV and bool(facts.command.launcher))
    needs_proof = is_explained or not has_faulted or bool(first and first.where)
    if may_have_faulted and (found := _stack_limit(facts, plan, needs_proof=needs_proof)):
        return [found]
    if is_explained:
        return []
    if first and first.signal == signal.SIGILL:
        return [_wrong_processor(f"rank {first.rank} on {first.host}", is_here=first.host == facts.host.name)]
    # A launcher or a shell passes it on as a status.
    if status in (-signal.SIGILL, SIGNAL_BASE + signal.SIGILL) and not first:
        return [_wrong_processor("the job", is_here=not (facts.spans_nodes or facts.command.is_remote))]
    if -status not in signals.FATAL or facts.is_rank:
        return []
    number = signal.Signals(-status)
    message = f"the job died of {number.name}: {signals.FATAL[number].cause}"
    return [
        finding("fatal-signal", Severity.WARNING, message, fix=signals.fix_for(number, is_python=facts.starts_python))
    ]


def _wrong_processor(who: str, *, is_here: bool) -> Finding:
    meaning, processor = signals.FATAL[signal.SIGILL], cpus.processor()
    message = f"{who} died of SIGILL: {meaning.cause}"
    if is_here and processor:
        message += f" than this {processor}"
    return finding("fatal-signal", Severity.WARNING, message, fix=meaning.fix)


def _stack_limit(facts: Facts, plan: Plan, *, needs_proof: bool) -> Finding | None:
    """The kernel tells nobody where a process faulted, so the program's code has to show it."""
    limit = plan.soft_limits(facts.host).get("stack", RLIM_INFINITY)
    if limit == RLIM_INFINITY:
        return None
    codes = _machine_code(facts, plan)
    allowed = f"the stack is limited to {units.format_size(limit)} (ulimit -s)"
    can_raise = facts.host.limits["stack"][1] != limit
    fix = "" if can_raise else "allocate large arrays on the heap, or ask the administrator for a higher hard limit"
    for word, code in codes.items():
        if (frame := _largest_frame(code)) >= limit:
            message = f"{word} died of SIGSEGV: one of its functions takes {units.format_size(frame)}, and {allowed}"
            return finding("stack-limit", Severity.WARNING, message, fix=fix)
    is_interpreted = any(is_python(word) or is_shell(word) for word in codes)
    if needs_proof or is_interpreted or not codes:
        return None
    message = f"the job died of SIGSEGV: {signals.FATAL[signal.SIGSEGV].cause}"
    evidence = f"that may be a bug; but {allowed}, and a large automatic array or a deep recursion ends the same way"
    advice = "to rule the stack out, add --set limits.stack=max; else run it under gdb" if can_raise else ""
    return finding("fatal-signal", Severity.WARNING, message, evidence, fix=advice)


def _machine_code(facts: Facts, plan: Plan) -> dict[str, bytes]:
    """The contents of the command's programs that are ELF files, by the word that names each."""
    codes = {}
    for word in (program.argv[0] for program in facts.command.programs if program.argv):
        path = files.which(word, plan.environ) or files.which(f"./{word}", plan.environ)
        code = files.head(path, _CODE_BYTES)
        if code.startswith(b"\x7fELF"):
            codes[word] = code
    return codes


def _largest_frame(code: bytes) -> int:
    sizes = (size for pattern in _FRAME_PATTERNS for size in re.findall(pattern, code, re.DOTALL))
    return max((abs(int.from_bytes(size, "little", signed=True)) for size in sizes), default=0)
