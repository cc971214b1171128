import pickle
import typing

import pytest

from mpilaunch import lean
from mpilaunch.facts.rank import RankInfo


def test_it_behaves_as_the_real_named_tuple():
    def observed(base):
        class Pair(base):
            first: int
            second: str = "b"

        for wrong in (Pair, lambda: Pair(1, 2, 3), lambda: Pair(1, third=3), lambda: Pair(1)._replace(third=3)):
            with pytest.raises((TypeError, ValueError)):
                wrong()
        pair = Pair(first=1)
        return pair, hash(pair), repr(pair), pair.second, pair._replace(second="c"), pair._asdict(), pair._fields

    assert observed(lean.NamedTuple) == observed(typing.NamedTuple)
    assert pickle.loads(pickle.dumps(RankInfo(1, 2, None, None))).size == 2
