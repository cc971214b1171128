"""What earlier runs tell about this one."""

from mpilaunch.model.catalogue.rule import Role, Rule

RULES = {
    "changed-since-success": Rule(
        "A program fails or hangs that has succeeded before, and something about its launch has changed since.",
        "A package, a library, a module, a variable, the profile or a node is another. That need not be the cause.",
        "undo one change at a time; `mpilaunch explain --job ID --against ID` lists all of them",
        role=Role.SEQUEL,
    ),
}
