"""The files that a post-mortem names. A directory of the test's own stands in for /dev/shm."""

from mpilaunch.explain import causes


def test_a_file_that_its_owner_unlinks_meanwhile_is_not_named(tmp_path, monkeypatch):
    for name in ("left", "passing"):
        (tmp_path / name).write_text("x")

    def in_use():
        (tmp_path / "passing").unlink()
        return set()

    monkeypatch.setattr(causes, "SHM", str(tmp_path))
    monkeypatch.setattr(causes, "_in_use", in_use)
    (found,) = causes._stray_segments(since=0)
    assert found.evidence == (f"{tmp_path}/left (1 B)",)
