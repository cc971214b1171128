import subprocess

import pytest

from sandbox import REPOSITORY


@pytest.mark.slow
def test_a_short_soak():
    result = subprocess.run([REPOSITORY / "scripts/soak", "--launches", "40"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "0 failures, 0 leftovers" in result.stdout
