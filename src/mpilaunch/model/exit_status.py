"""Exit statuses. mpilaunch keeps a death by signal N as -N, while shells and launchers report it as 128 + N."""

SIGNAL_BASE = 128


def as_shell_reports(status: int) -> int:
    return status if status >= 0 else SIGNAL_BASE - status
