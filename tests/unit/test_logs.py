import gzip
import random
import subprocess

import pytest

from mpilaunch.explain import logs
from mpilaunch.model.catalogue import RULES, failures, history, running, setup, site, starting
from sandbox import STACKS

LINE = "There are not enough slots available in the system to satisfy the 4 slots"
FORMS = {
    "rank prefix": f"3: {LINE}\n",
    "timestamp": f"2026-01-02T03:04:05.678Z [rank0]: {LINE}\n",
    "colour": LINE.replace("enough", "\x1b[1;31menough\x1b[0m") + "\n",
    "crlf": LINE.replace(" slots a", "\r\nslots a") + "\r\n",
    "cut word": LINE.replace("available", "avai\nlable") + "\n",
    "cut behind a prefix": "[1,0]<stderr>:" + LINE.replace("enough", "eno\nugh") + "\n",
    "interleaved": "12:00:01 0: There are not\n12:00:01 1: step 4, loss 0.3\n12:00:02 0: enough slots available\n",
    "binary": "\0\udcff\udcfe" * 50 + LINE,
}


def scan(data, size=logs.BLOCK):
    scanner = logs.Scanner(own=True)
    scanner.read("log", (data[at : at + size] for at in range(0, len(data), size)))
    return scanner.explain().findings


def explain(*words, data=b""):
    return subprocess.run([STACKS / "bin/mpilaunch", "explain", *words], input=data, capture_output=True)


@pytest.mark.parametrize("form", FORMS)
def test_a_phrase_is_found_in_any_form_and_at_any_block_boundary(form):
    dice = random.Random(form)
    for _ in range(20):
        before = dice.randrange(600)
        text = "epoch 1: no error, enough memory available\n" * before + FORMS[form]
        found = scan(text.encode(errors="surrogateescape"), dice.randrange(20, 9000))
        assert [each.rule for each in found] == ["not-enough-slots"]
        assert f"log:{before + 1}" in f"{found[0].message} {found[0].evidence[0]}"


def test_every_phrase_finds_its_rule():
    for name, rule in RULES.items():
        assert all(text.endswith(".") for text in (rule.what, rule.why))
        for phrase in (*rule.signs, *rule.hints):
            assert name in [each.rule for each in scan(phrase.rstrip("$").replace("...", " x ").encode())], phrase


def test_no_rule_takes_the_place_of_another():
    assert len(RULES) == sum(len(each.RULES) for each in (failures, history, running, setup, site, starting))


def test_sure_signs_come_first_and_vague_words_name_nothing():
    found = scan(b"Bus error\nreceived 0 items of ancdata\nAF_UNIX path too long\n")
    assert [each.rule for each in found] == ["nofile-low", "tmpdir-too-long", "shm-too-small"]
    assert scan(b"ChildFailedError\nunhandled system error\non a NULL communicator\n") == []
    assert scan(b"Read -1, expected 9, errno = 14\nSignalException: Process 7 got signal: 15\n") == []


def test_the_command(tmp_path):
    packed = gzip.compress(LINE.encode() + random.Random(1).randbytes(10**6))
    (tmp_path / "cut.gz").write_bytes(packed[: len(packed) // 2])
    for done in (explain("-", data=packed), explain(tmp_path / "cut.gz"), explain("-", data=LINE.encode("utf-16"))):
        assert (done.returncode, b"[not-enough-slots]" in done.stdout) == (0, True)
    assert explain("-", data=b"all is well").returncode == 1
    assert RULES["hwloc-gl"].why.encode() in explain("hwloc-gl").stdout
    typo = explain("hwloc-lg")
    assert (typo.returncode, b"did you mean 'hwloc-gl'" in typo.stderr) == (2, True)
