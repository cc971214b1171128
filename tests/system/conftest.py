import pytest

import cluster
import sandbox


@pytest.fixture
def freezer():
    with cluster.cgroup() as path:
        yield path


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Every test in this directory runs in a machine of its own."""
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    failure = sandbox.call(lambda: pyfuncitem.obj(**arguments))
    if failure:
        pytest.fail(failure, pytrace=False)
    return True
