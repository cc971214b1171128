"""A dead creator is no proof while a possible reader lives."""

import os
import re
import time
from pathlib import Path

import pytest

from harness import Job, clean, kill, named, run, until, write

READER = "python $JOBS/late_reader.py"
DEAD = 4000000


def queued_segment(job):
    (path,) = Path("/dev/shm").glob(f"torch_{re.search(r'by (.*)', job.says('queued').out)[1]}_*")
    return path


def backdate(path, seconds=120):
    os.utime(path, (time.time() - seconds,) * 2)


@pytest.mark.slow
def test_a_queued_tensor_outlives_its_sender_but_not_its_job():
    other = Job("mpilaunch sh -c 'echo began; until [ -e end ]; do sleep 0.05; done'").says("began")
    live, dead = Job(READER, "torch"), Job(f"mpilaunch {READER}", "torch")
    needed, lost = queued_segment(live), queued_segment(dead)
    # This job's manager dies with it, and so cannot remove its segments. The live job's manager does not know them.
    manager = next(process for process in named("torch_shm_manager") if "MPILAUNCH_JOB" in process.environ())
    kill([manager, manager.parent()])
    dead.wait()
    until(lambda: not lost.exists(), dead)
    # To the other job's end it has to look both new and settled, so the job's record is backdated with it.
    (record,) = Path("/tmp/mpilaunch-0").glob("*.job")
    record.write_text(re.sub(r'"time": [\d.]+', f'"time": {time.time() - 300}', record.read_text()))
    backdate(needed)
    write("end", "")
    other.quietly_succeeds()
    (item,) = [item for item in clean() if item["name"] == str(needed)]
    assert "torch_shm_manag" in item["reason"]
    write("go", "")
    assert "sum 7000" in live.quietly_succeeds().out
    until(lambda: not os.listdir("/dev/shm"))


def test_joblibs_folder_stays_while_an_orphaned_worker_could_open_it():
    folder = write(f"/dev/shm/joblib_memmapping_folder_{DEAD}_ab_cd/array.pkl", "x").parent
    backdate(folder)
    run("python $JOBS/orphans.py sleeps fork exit").succeeds()
    clean()
    assert folder.exists()
    kill(named("python"))
    clean()
    assert not folder.exists()


def test_joblibs_folder_stays_for_its_own_tracker_and_not_for_another():
    known, unknown = (Path(f"/dev/shm/joblib_memmapping_folder_{DEAD}_{name}") for name in ("ab", "cd"))
    for folder in (known, unknown):
        backdate(write(folder / "array.pkl", "x").parent)
    code = "# from joblib.externals.loky.backend.resource_tracker import main\nname = input(); print('known'); input()"
    reader, writer = os.pipe()
    os.write(writer, f"{known}\n".encode())
    Job(["python", "-uc", code], stdin=reader).says("known")
    clean()
    assert (known.exists(), unknown.exists()) == (True, False)


def test_a_profiles_kind_stays_while_a_program_lives_that_may_know_of_it():
    bystander = Job("sleep 600")
    segment = write(f"/dev/shm/mylib_{DEAD}", "x")
    backdate(segment)
    write("p.yaml", "cleanup:\n  owned_segments: ['mylib_{pid}']")
    clean("--older-than 0 -p p.yaml")
    assert segment.exists()
    bystander.kill_tree()
    clean("--older-than 0 -p p.yaml")
    assert not segment.exists()
