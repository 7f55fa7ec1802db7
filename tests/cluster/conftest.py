import functools
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.cluster import node
from tests.cluster.jobs import EXAMPLES, NAMESPACE, ROOTS_NAMESPACE, running_job
from tests.harness import kubernetes_operators, namespaces
from tests.harness.kubernetes import control_plane, rendered

_AT_ONCE = 5


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp
    with (
        namespaces.network(folder("network")),
        control_plane(folder("control-plane"), node.CONTROLLERS) as started,
        node.node(started, folder("node")),
    ):
        started.namespaces(NAMESPACE)
        started.namespaces(ROOTS_NAMESPACE, profile="baseline")
        yield started


@pytest.fixture(scope="session")
def incidents(cluster, tmp_path_factory):
    """The folder behind the examples' volume claim."""
    folder = tmp_path_factory.mktemp("incidents")
    folder.chmod(0o1777)
    claim = yaml.safe_load((EXAMPLES / "incidents.yaml").read_text())
    claim["metadata"]["namespace"] = NAMESPACE
    spec = {
        "capacity": claim["spec"]["resources"]["requests"],
        "accessModes": claim["spec"]["accessModes"],
        "hostPath": {"path": str(folder)},
    }
    volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "incidents"}}
    cluster.create(volume | {"spec": spec}, claim)
    return folder / "incidents"


@pytest.fixture(scope="session")
def monitoring(cluster, tmp_path_factory):
    objects = rendered({"podMonitor": {"interval": "5s"}})
    directory = tmp_path_factory.mktemp("monitoring")
    with kubernetes_operators.monitoring(cluster, objects, directory) as started:
        yield started


@pytest.fixture(scope="session")
def start(cluster, incidents, monitoring):
    """Gives a context in which an example runs, and Prometheus has seen it train."""
    return functools.partial(running_job, cluster, monitoring, incidents)


@pytest.fixture(scope="session", autouse=True)
def outcomes(request):
    """The tests mostly wait, and share one cluster. So a few run at a time, each in a thread."""

    def arguments(test):
        given = test.callspec.params if hasattr(test, "callspec") else {}
        fixtures = inspect.signature(test.obj).parameters.keys() - given
        return given | {name: request.getfixturevalue(name) for name in fixtures}

    ours = [test for test in request.session.items if "outcomes" in test.fixturenames]
    calls = {test: functools.partial(test.obj, **arguments(test)) for test in ours}
    threads = ThreadPoolExecutor(_AT_ONCE)
    yield {test: threads.submit(call) for test, call in calls.items()}
    threads.shutdown(wait=False, cancel_futures=True)


def pytest_pyfunc_call(pyfuncitem):
    pyfuncitem.funcargs["outcomes"][pyfuncitem].result()
    return True
