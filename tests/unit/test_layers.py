import re

from sandbox import REPOSITORY

LAYERS = ["cli", "slurm", "run", "clean", "plan", "profile", "rules", "facts"]
PACKAGE = REPOSITORY / "src/mpilaunch"


def test_imports_point_down():
    upwards = []
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0]
        above = LAYERS[: LAYERS.index(own)] if own in LAYERS else [] if own.startswith("__") else LAYERS
        imported = re.findall(r"from mpilaunch(?:\.| import )(\w+)", path.read_text())
        upwards += [(path.name, name) for name in imported if name in above or own == "injected"]
    assert upwards == []
