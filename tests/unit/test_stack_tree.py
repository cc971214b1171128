"""The tree of stacks and the sentence. All ranks, hosts and frames here are invented."""

from mpilaunch.model.watch import Activity, Frame, RankView
from mpilaunch.watch import stack_tree

MAIN = Frame("main", "/src/main.py", 40)


def rank(number, call="Barrier", frames=(MAIN,), activity=Activity.WAITING):
    where = frames[-1].place if frames else ""
    host = f"n{number // 128 + 1}"
    return RankView(
        "launch", number, 512, host, number, "srun", activity=activity, call=call, where=where, frames=frames
    )


def with_one_odd():
    return [*map(rank, range(511)), rank(511, "Recv", (MAIN, Frame("load", "/src/io.py", 88)))]


def test_the_sentence_names_the_odd_rank_first():
    expected = "rank 511 is in Recv (io.py:88); the other 511 are in Barrier (main.py:40)"
    assert stack_tree.sentence(with_one_odd()) == expected


def test_the_sentence_for_ranks_that_agree_and_for_one_alone():
    assert stack_tree.sentence([rank(0), rank(1)]) == "all 2 are in Barrier (main.py:40)"
    assert stack_tree.sentence([rank(3, "", (), Activity.STOPPED)]) == "rank 3 is stopped"


def test_equal_paths_are_merged_and_the_odd_one_comes_first():
    assert stack_tree.lines(with_one_odd()) == [
        "ranks 0-511 on n[1-4]",
        "  main (main.py:40)",
        "  rank 511 on n4",
        "    load (io.py:88)",
        "  ranks 0-510 on n[1-4]",
    ]


def test_a_rank_without_a_stack_is_shown_too():
    assert stack_tree.lines([rank(0, "", (), Activity.SLEEPING)]) == ["rank 0 on n1", "  no stack; sleeping"]


def test_scattered_ranks_in_many_places_fit_a_screen():
    ranks = [rank(number, frames=(MAIN, Frame("step", "a.py", number % 50 + 1))) for number in range(5000)]
    lines = stack_tree.lines(ranks)
    assert len(lines) <= 36 and max(map(len, lines)) <= 140
    assert "  45 more paths, of 4500 ranks" in lines
    assert "; 4600 more are elsewhere; the other 100 are in" in stack_tree.sentence(ranks)


def test_deep_stacks_do_not_hide_where_the_ranks_are():
    def deep(name):
        return tuple(Frame(f"{name}{depth}", "a.py", depth + 1) for depth in range(24))

    lines = stack_tree.lines([rank(0, frames=deep("a")), rank(1, frames=deep("b")), rank(2, frames=deep("b"))])
    assert len(lines) <= 36
    assert {"rank 0 on n1", "  a23 (a.py:24)", "ranks 1-2 on n1", "  b23 (a.py:24)"} <= set(lines)


def test_a_host_may_have_any_name():
    assert stack_tree.folded(["n1", "n2", "n3"]) == "n[1-3]"
    assert "a[" in stack_tree.folded(["a[", "@b"])
