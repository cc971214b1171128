import os
import random
import re
import time

import jsonschema
import pytest
import yaml

from mpilaunch.errors import Error
from mpilaunch.profile import lookup, schema, sources
from mpilaunch.state.cache import Cache
from sandbox import REPOSITORY

EXAMPLE = """\
version: 1
description: A100 nodes
extends: gpu-node
match: {hostname: "gpu*", partition: a100}
tmpdir: {mode: private, candidates: [/local/$USER, /tmp], min_free: 64M, keep: on-failure}
session_dir: {candidates: [/tmp, /dev/shm]}
shm: {min_free: 1G}
hwloc: {exclude: [gl, opencl]}
mca: {btl_vader_single_copy_mechanism: none}
env:
  set: {A: NO, B: off, C: 0700, D: 1.10, E: 12:30, F: null, G: ""}
  default: {NCCL_IB_HCA: mlx5}
  unset: [DISPLAY]
limits: {nofile: 65536, memlock: max}
verify: {mode: auto, timeout: 20s}
cleanup: {processes: mpi, older_than: 10m}
rules: {shm-too-small: error, bound-to-one-core: off}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        path = tmp_path / "p.yaml"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return lookup.load(str(path), {}, [(key, value, "--set") for key, value in overrides])

    return load


def values(profile):
    return {key: setting.value for key, setting in profile.settings.items()}


def test_a_full_profile(load):
    profile = load(EXAMPLE)
    assert profile.table("env.set") == {
        "A": "NO",
        "B": "off",
        "C": "0700",
        "D": "1.10",
        "E": "12:30",
        "F": "null",
        "G": "",
    }
    assert (profile["shm.min_free"], profile["cleanup.older_than"]) == (2**30, 600)
    assert profile["threads.share"] is True
    assert profile.table("rules") == {"shm-too-small": "error", "bound-to-one-core": "off"}
    assert profile.origin("shm.min_free").endswith("p.yaml:7")


def _anchored(text):
    """Every section comes from an anchor, through a merge key."""
    parsed = yaml.load(text, yaml.BaseLoader)
    sections = {name: inner for name, inner in parsed.items() if isinstance(inner, dict)}
    anchors = [f"x-{name}: &{name} {yaml.dump(inner, default_flow_style=True)}" for name, inner in sections.items()]
    plain = yaml.dump({name: value for name, value in parsed.items() if name not in sections})
    return "".join([*anchors, plain, *(f"{name}: {{<<: *{name}}}\n" for name in sections)])


def _respelled(text):
    for old, new in ((r"(\d)([MG])\b", r"\1 \2iB"), ("10m", "10 min"), (": true", ": On"), (r"\[(DISPLAY)]", r"\1")):
        text = re.sub(old, new, text)
    return re.sub(r"\b(mode|keep|processes): ([\w-]+)", lambda found: f"{found[1]}: {found[2].upper()}", text)


FORMS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "comments": lambda text: "# one\n---\n" + text.replace("\n", "  # two\n\n"),
    "empty-sections": lambda text: text + "commands:\ngpus: {}\nnodes: ~\n",
    "spellings": _respelled,
    "anchors": _anchored,
}
SHIPPED = sorted((REPOSITORY / "configs").rglob("*.yaml"))


@pytest.mark.parametrize("form", FORMS)
def test_forms_that_mean_the_same(load, form):
    for text in (EXAMPLE, *(path.read_text() for path in SHIPPED)):
        assert values(load(FORMS[form](text))) == values(load(text)), text


def test_durations_as_people_and_slurm_write_them(load):
    validator = jsonschema.Draft7Validator(schema.json_schema())
    for text in ("5400", "90 min", "1.5H", "1h30m", "1 h 29 min 60 s", "1:30:00", "0-01:30:00"):
        assert load(f"cleanup.grace: {text}")["cleanup.grace"] == 5400, text
        validator.validate({"cleanup.grace": text})
    assert load("cleanup.grace: 2-00:00:01")["cleanup.grace"] == 2 * 86400 + 1
    for text in ("1:30", "1h30", "1:75:00", "h", "-1s", "1e3", "nan", "2-12", "1 fortnight"):
        with pytest.raises(Error, match="not a duration"):
            load(f"cleanup.grace: {text}")


def test_the_json_schema_agrees_with_the_reader(load):
    validator = jsonschema.Draft7Validator(schema.json_schema())
    validator.check_schema(validator.schema)
    for text in (EXAMPLE, "", "tmpdir.mode: auto", *(path.read_text() for path in SHIPPED)):
        for form in (str, *(FORMS[name] for name in ("empty-sections", "spellings", "anchors") if "\n" in text)):
            validator.validate(yaml.safe_load(form(text)))
    faulty = ("tmpdri:", "tmpdir: {mode: x}", "shm: {min_free: lots}", "rules: {no: off}", "env: {set: {A: [b]}}")
    for text in (*faulty, "tmpdir: {candidates: [scratch]}", "mpi: {allow_root: maybe}", "tmpdir: private"):
        assert not validator.is_valid(yaml.load(text, yaml.BaseLoader)), text
        with pytest.raises(Error):
            load(text)


def test_a_cached_profile_is_the_same_and_an_edit_is_noticed(tmp_path):
    reading, path = sources.ProfileReader(cache=Cache(str(tmp_path / f"mpilaunch-{os.geteuid()}"))), tmp_path / "p.yaml"
    for text in (EXAMPLE, EXAMPLE, EXAMPLE.replace("64M", "32M")):
        path.write_text(text)
        assert lookup.load(str(path), {}, reading=reading).settings == lookup.load(str(path), {}).settings
    assert list(tmp_path.glob("*/cache/*"))


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "tmpdir:\nenv:\n  set:\n"])
def test_an_empty_profile_has_the_defaults(load, text):
    assert load(text)["tmpdir.mode"] == "auto"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\ntmpdir:\n  mod: auto", "p.yaml:3: unknown key 'tmpdir.mod'; did you mean 'tmpdir.mode'"),
        ("shm: {}\nshm: {}", "p.yaml:2: 'shm' is repeated"),
        ("tmpdir.mode: auto\ntmpdir: {mode: auto}", "p.yaml:2: 'tmpdir.mode' is repeated"),
        ("tmpdir: private", "holds keys such as tmpdir.mode"),
        ("tmpdir:\n\tmode: auto", "p.yaml:2: a tab"),
        ("tmpdir: {mode: [a]}", "not a list"),
        ("tmpdir: {candidates: [scratch]}", "relative path"),
        ("shm: {min_free: lots}", "not a size"),
        ("env: {set: {A: {b: c}}}", "takes plain values"),
        ("env: {set: {'A=B': c}}", "not a valid variable name"),
        ('env: {set: {A: "\\0"}}', "NUL"),
        ("rules: {hwlocgl: off}", "did you mean 'hwloc-gl'"),
        ("cleanup: {held_segments: ['*']}", "three fixed characters"),
        ("version: 2\nnovelty: 1", "upgrade mpilaunch"),
        ("extends: p.yaml", "circle"),
        ("extends: gpu_node", "p.yaml:1: there is no profile 'gpu_node'; did you mean 'gpu-node'"),
        ("- a", "a profile is a mapping"),
        ("a: [", "not valid YAML"),
        ("description: a\n---\ndescription: b", "expected a single document in the stream, but found another"),
        (b"\xff\x00\x01", "not a text file"),
        ("a: " + "[" * 100, "nested too deeply"),
        ("x-a: &a [*a]", "too large"),
        ("x-0: &0 [a]\n" + "".join(f"x-{n + 1}: &{n + 1} [*{n}, *{n}]\n" for n in range(60)), "too large"),
        ("#" * 1000001, "over 1 MB"),
        ("description: !!python/object/apply:os.system [exit]", "not a list"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_faults_name_their_cause(load, text, message):
    with pytest.raises(Error) as caught:
        load(text)
    assert message in str(caught.value)


def test_all_faults_are_reported_at_once(load):
    with pytest.raises(Error) as caught:
        load("a: 1\nshm: {min_free: x}\nb: 2")
    assert len(caught.value.lines) == 3


def test_a_choice_may_be_in_any_case(load):
    profile = load("tmpdir: {mode: PRIVATE, keep: On-Failure}\nrules: {HWLOC-GL: Error}", ("verify.mode", "Never"))
    assert (profile["tmpdir.mode"], profile["tmpdir.keep"], profile["verify.mode"]) == (
        "private",
        "on-failure",
        "never",
    )
    assert profile.table("rules") == {"hwloc-gl": "error"}
    with pytest.raises(Error, match=r"did you mean 'tmpdir\.mode'"):
        load("tmpdir: {MODE: auto}")


@pytest.mark.parametrize(
    "line", ["  mode:{}private", "  mode{}: private", " {} mode: private", "  mo{}de: auto", "  candidates: [/tmp{}]"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_invisible_character_is_named_with_its_line(load, line, encoding):
    # YAML takes these two for line breaks, which do harm only between a key and its value.
    breaks = "\u2028\x85" if line.startswith("  mo") else ""
    for char in "\xa0\u2009\u202f\u3000\u200b\u200e\u2060\ufeff\xad\x0c\x1b\u3164\ufe0f" + breaks:
        text = f"# a\xa0comment\ndescription: 8\xa0GPUs\ntmpdir:\n{line.format(char)}\n\n  keep: never\nshm: {{}}\n"
        with pytest.raises(Error) as caught:
            load(text.encode(encoding))
        (message,) = caught.value.lines
        assert "p.yaml:4: " in message and f"U+{ord(char):04X}" in message


def test_unusual_spaces_stay_where_they_are_meant(load):
    profile = load("env.set.A: a\xa0b\u200b\nshm.min_free: 1\xa0GiB\nshm.dir: /a\xa0b")
    assert (profile["env.set.A"], profile["shm.min_free"], profile["shm.dir"]) == ("a\xa0b\u200b", 2**30, "/a\xa0b")


LONG = "x" * 400_000
HUGE = {
    "aliased scalar": f"x-a: &a /{LONG}\ntmpdir.candidates: [{'*a,' * 40_000}]",
    "aliased variable": f"x-a: &a {LONG[:99_000]}\nenv.set:\n" + "".join(f" V{n}: *a\n" for n in range(20_000)),
    "aliased key": f"x-a: &a {LONG}\nenv:\n" + " *a : 1\n" * 20_000,
    "unknown keys": "".join(f"tmpdir_{n}: 1\n" for n in range(20_000)),
    "unknown rules": "rules:\n" + "".join(f" rule-{n}: off\n" for n in range(20_000)),
    "repeated keys": "description: a\n" * 20_000,
    "invisible keys": "".join(f"key\xa0{n}: 1\n" for n in range(20_000)),
    "merges": "<<: [" + "".join(f"{{k{n}: 1}}," for n in range(12_000)) + "]",
    "long key": f"? {LONG}\n: 1",
    "long choice": f"tmpdir.mode: {LONG}",
    "long name": f"extends: {LONG[:4000]}",
    "long alias": f"description: *{LONG}",
    "long duration": f"cleanup.grace: {'.1' * 400_000}",
    "long list": f"tmpdir.candidates: {'/a,' * 300_000}",
    "wildcards": f"cleanup.held_segments: [abc{'*a' * 30}b]",
    "directives": "".join(f"%TAG !t{n}! x\n" for n in range(50_000)) + "---\na: 1",
    "long tag": f"%TAG !t! {LONG}\n---\nx-a: [{'!t!a a,' * 40_000}]",
}


def is_refused_briefly(load, text):
    began = time.process_time()
    with pytest.raises(Error) as caught:
        load(text)
    return time.process_time() - began < 3 and len(str(caught.value)) < 6000


@pytest.mark.parametrize("name", HUGE)
def test_a_huge_profile_gets_a_quick_and_short_refusal(load, name):
    assert is_refused_briefly(load, HUGE[name])


def test_a_chain_of_extends_has_an_end(load, tmp_path):
    for number in range(1200):
        (tmp_path / f"{number}.yaml").write_text(f"extends: {number - 1}.yaml" if number else "description: a")
    load("extends: 20.yaml")
    assert is_refused_briefly(load, "extends: 1199.yaml")


def test_lookup_order_and_extending_the_same_name(tmp_path, monkeypatch):
    home, site = tmp_path / ".config/mpilaunch/profiles", tmp_path / "site"
    for directory, name in ((home, "gpu-node.yml"), (site, "gpu-node.yaml"), (tmp_path, "gpu-node.yaml")):
        directory.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(
            f"extends: gpu-node\nenv: {{set: {{WHO: {directory.name}, {directory.name}: y}}}}"
        )
    monkeypatch.chdir(tmp_path)
    environ = {"HOME": str(tmp_path), "MPILAUNCH_PROFILE_PATH": f".::{site}", "MPILAUNCH_PROFILE": "gpu-node"}
    profile = lookup.load(None, environ)
    assert profile.table("env.set") == {"WHO": "site", "site": "y", "profiles": "y"}
    assert profile["limits.nofile"] == 65536
    assert lookup.load("ci", environ)["mpi.allow_root"] is True


def test_a_later_word_on_a_variable_holds(load):
    profile = load("env: {set: {A: 1, B: 1}}", ("env.unset", "A"), ("env.default.B", "2"))
    assert (profile.table("env.set"), profile.table("env.default")) == ({}, {"B": "2"})


def test_the_last_layer_that_names_a_key_wins(tmp_path):
    dice = random.Random(1)
    choices = {"tmpdir.mode": ["auto", "private"], "hwloc.exclude": ["gl", "a,b", "[]"], "mca.x": ["1", "NO"]}
    for _ in range(50):
        expected, parent = {}, "default"
        for depth in range(dice.randint(1, 4)):
            layer = {key: dice.choice(texts) for key, texts in choices.items() if dice.random() < 0.5}
            path = tmp_path / f"{depth}.yaml"
            path.write_text(f"extends: {parent}\n" + "".join(f"{key}: {text}\n" for key, text in layer.items()))
            expected |= {key: schema.convert(key, text) for key, text in layer.items()}
            parent = os.path.basename(path)
        assert values(lookup.load(str(path), {})).items() >= expected.items()
