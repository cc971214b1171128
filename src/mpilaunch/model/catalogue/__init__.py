"""Every kind of launch failure that has a name. Ids are permanent: profiles and scripts use them."""

from mpilaunch.model.catalogue import failures, history, running, setup, site, starting
from mpilaunch.model.catalogue.rule import Role, Rule

__all__ = ["OF_TRIALS", "RULES", "Role", "Rule"]

RULES: dict[str, Rule] = {
    **failures.RULES,
    **starting.RULES,
    **setup.RULES,
    **running.RULES,
    **history.RULES,
    **site.RULES,
}
# A failed trial is reported under one of these ids. Any other cause is told as a startup-failure, so that
# a level which the user has given that rule holds, however many rules are added.
OF_TRIALS = frozenset(failures.RULES)
