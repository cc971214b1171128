"""What all launchers called mpirun or mpiexec have in common."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from mpilaunch.integrations import schedulers
from mpilaunch.integrations.launchers.base import Launcher, Logins, TrialLaunch
from mpilaunch.integrations.machine import Machine, is_this_host
from mpilaunch.model.enums import Hint
from mpilaunch.model.facts import Facts
from mpilaunch.model.plan import Draft
from mpilaunch.model.program import ParsedOption, Variables
from mpilaunch.text import first

_OWN_SHELL = re.compile(r"[rs]sh_(?:agent|args)|launch_agent|HYDRA_(?:LAUNCHER|BOOTSTRAP)")
_HOST = re.compile(r"\w[\w.@-]*")


class Mpirun(Launcher):
    is_mpirun = True
    separates_programs = True
    process_names: tuple[str, ...] = ("mpirun", "mpiexec")
    hint_words: Mapping[Hint, tuple[str, ...]] = {Hint.OTHER_NODES: ("-host", " -H ", "machinefile")}

    host_list_options = ""
    host_file_options = ""
    counting_options = ""  # change how many ranks it starts where it is given no number
    export_options = ""  # give the ranks a variable
    one_per_node: tuple[str, ...] = ()  # the words that start one rank on each node
    binding_options = ""
    harmless_options = ""  # only place ranks or direct their output, so a trial can do without them

    def exported(self, options: Sequence[ParsedOption]) -> Variables:
        pairs = (
            "=".join(option.values).partition("=") for option in options if option.name in self.export_options.split()
        )
        return tuple((name, value) for name, equals, value in pairs if name and equals)

    def fills_allocation(self, facts: Facts) -> bool:
        changing = f"{self.size_options} {self.counting_options} {self.host_options} {self.program_file_options}"
        return bool(self.counting_options) and not facts.command.option(*changing.split())

    def first_host(self, facts: Facts, machine: Machine) -> str:
        return first(self.hosts(facts, machine))

    def hosts(self, facts: Facts, machine: Machine) -> list[str]:
        """In the order in which it is given them. Empty if they are unknown."""
        command = facts.command
        if facts.is_confined:
            return [machine.hostname]
        for option in command.options:
            if option.name in self.host_list_options.split():
                return [entry.partition(":")[0] for entry in option.values[0].split(",")]
            if option.name in self.host_file_options.split():
                return re.findall(r"^\s*(?:\S+@)?([\w.-]+)", machine.text(option.values[0]), re.MULTILINE)
        if command.option(*self.host_options.split()):
            return []
        return [slots.host for slots in schedulers.get(facts.allocation.scheduler).slots(machine)]

    def places_ranks(self, plan: Draft, facts: Facts) -> bool:
        return bool(facts.command.option(*self.binding_options.split()))

    def trial(self, facts: Facts, *, everywhere: bool) -> TrialLaunch:
        """Two ranks. Any option that is left out and is not known to be harmless is owned up to."""
        words: list[str] = []
        has_all_options = True
        for option in facts.command.options:
            if self.is_about_other_hosts(option):
                if everywhere:
                    words += option.words
            elif option.name in self.start_up_options.split():
                words += option.words
            elif option.name not in f"{self.size_options} {self.binding_options} {self.harmless_options}".split():
                has_all_options = False
        ranks = 1 if facts.size == 1 else 2
        return TrialLaunch([*words, "-n", str(ranks)], ranks, has_all_options)

    def once_on_each_node(self, facts: Facts, failed_host: str) -> list[str] | None:
        command = facts.command
        if not self.one_per_node or command.unknown or command.option("rankfile", "rf", self.program_file_options):
            return None
        kept = [
            option
            for option in command.options
            if self.is_about_other_hosts(option) or option.name in self.start_up_options.split()
        ]
        # The working directory may be what a node lacks.
        words = [word for option in kept if not option.name.endswith(("wd", "wdir")) for word in option.words]
        return [*words, *self.one_per_node, "-wdir", "/"]

    def logins(self, facts: Facts, machine: Machine) -> Logins | None:
        command = facts.command
        settings = " ".join([*facts.parameters, *(name for name in machine.environ if "HYDRA_" in name)])
        if facts.allocation.id or command.option(*self.remote_options.split()) or _OWN_SHELL.search(settings):
            return None
        named = dict.fromkeys(self.hosts(facts, machine))
        hosts = [host for host in named if _HOST.fullmatch(host) and not is_this_host(host, machine.hostname)]
        directory = os.path.dirname(machine.real_path(machine.which(command.head.argv[0])))
        return Logins(hosts, f"{directory}/{self.companion}", searches_path=False) if hosts and self.companion else None

    def is_about_other_hosts(self, option: ParsedOption) -> bool:
        return option.name in f"{self.host_options} {self.remote_options}".split()
