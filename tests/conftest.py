from collections import Counter

collect_ignore = ["kernel"]  # scripts/test-kernel runs those, on a machine of their own


def pytest_terminal_summary(terminalreporter):
    """Say how often a test has put up with a launcher's own glitch. If wrapped jobs have more, it may be ours."""
    reports = [report for outcome in ("passed", "failed") for report in terminalreporter.stats.get(outcome, [])]
    notes = [value.split() for report in reports for name, value in report.user_properties if name == "glitch"]
    calls = Counter((helper, side) for helper, side, _ in notes)
    fired = Counter((helper, side) for helper, side, has_fired in notes if has_fired == "1")
    for helper, side in sorted(calls):
        terminalreporter.write_line(f"{helper} fired for {fired[helper, side]} of {calls[helper, side]} {side} jobs")
