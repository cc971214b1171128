"""Finding the nodes that make a trial across many fail, by halving.

A node may fail by itself, or only with others, as when its network is at fault. The second kind ends in a pair
whose nodes each pass alone, and a third node then tells which of the two it is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from mpilaunch.model.site import Suspects

Group = tuple[str, ...]
MAX_TRIALS = 48  # enough for two faulty nodes among a thousand
_MAX_FAILURES = 24  # each may take a trial's whole time limit


class _OutOfTrials(Exception):
    pass


def suspects(hosts: Sequence[str], passes: Callable[[Sequence[str]], bool]) -> list[Suspects]:
    search = _Search(tuple(hosts), passes)
    return [] if search.passes(tuple(hosts)) else list(search.within(tuple(hosts)))


def _halves(group: Group) -> tuple[Group, Group]:
    return group[: len(group) // 2], group[len(group) // 2 :]


def _smallest(group: Group, fails: Callable[[Group], bool]) -> Group:
    """Halve it for as long as one of the halves still fails."""
    while len(group) > 1 and (half := next(filter(fails, _halves(group)), None)):
        group = half
    return group


class _Search:
    def __init__(self, hosts: Group, passes: Callable[[Sequence[str]], bool]) -> None:
        self._hosts, self._passes = hosts, passes
        self._results: dict[Group, bool] = {}

    def passes(self, group: Group) -> bool:
        if group not in self._results:
            if len(self._results) >= MAX_TRIALS or list(self._results.values()).count(False) >= _MAX_FAILURES:
                raise _OutOfTrials
            self._results[group] = self._passes(group)
        return self._results[group]

    def within(self, group: Group) -> Iterator[Suspects]:
        """The group is known to fail."""
        if len(group) == 1:
            yield Suspects(group, group)
            return
        try:
            failing = [half for half in _halves(group) if not self.passes(half)]
            if not failing:
                yield self._between(*_halves(group))
        except _OutOfTrials:
            yield Suspects(group, group)
            return
        for half in failing:
            yield from self.within(half)

    def _between(self, first: Group, second: Group) -> Suspects:
        """Each side passes alone, and they fail together."""
        first = _smallest(first, lambda part: not self.passes(part + second))
        second = _smallest(second, lambda part: not self.passes(first + part))
        both = first + second
        proven = [host for group, passed in self._results.items() if passed and len(group) > 1 for host in group]
        third = next((host for host in (*proven, *self._hosts) if host not in both), None)
        if third and len(both) == 2:
            failing = tuple(host for host in both if not self.passes((host, third)))
            return Suspects(failing or both, both)
        return Suspects(both, both)
