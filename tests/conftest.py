import asyncio
import shutil

import pytest

from carpool_core.worker.errors import WorkerError
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_core.worker.host.trainer import EXECUTOR_MODULE
from carpool_datasite.study_store import WORKER_OUTPUT_FILE
from tests.support.federation import FederationFixture


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Add workers' tracebacks to a failed test's output. The product omits them from every error message."""
    report = yield
    if report.failed:
        details = list_worker_errors(call.excinfo.value) if call.excinfo else []
        if directory := item.funcargs.get("tmp_path"):
            details += [path.read_text() for path in directory.rglob(WORKER_OUTPUT_FILE)]
        report.sections += [("worker traceback", detail) for detail in details]
    return report


def list_worker_errors(error):
    """Return the `detail` of each WorkerError in the context chain and exception groups of `error`."""
    errors = [error]
    for error in errors:
        nested = [error.__context__, *getattr(error, "exceptions", ())]
        errors += [item for item in nested if item is not None and item not in errors]
    return [error.detail for error in errors if isinstance(error, WorkerError)]


@pytest.fixture(scope="session")
def fork_server_fd():
    """A descriptor for `ForkServerClient.attach(os.dup(...))`, so that all tests share one torch import."""
    with asyncio.Runner() as runner:
        fork_server = runner.run(ForkServerClient.start(EXECUTOR_MODULE))
        yield fork_server.fileno()
        runner.run(fork_server.close())


@pytest.fixture
def federation(tmp_path, fork_server_fd):
    """Four sites and an orchestrator in `tmp_path`, not yet serving."""
    return FederationFixture.build(tmp_path, fork_server_fd)


@pytest.fixture(scope="session")
def _finished_study_template(tmp_path_factory, fork_server_fd):
    """The homes of one completed study, built once per session."""
    directory = tmp_path_factory.mktemp("finished")

    async def run_study():
        async with FederationFixture.build(directory, fork_server_fd).serve() as federation:
            await federation.run_study(await federation.submit_and_approve())

    asyncio.run(run_study())
    return directory


@pytest.fixture
def finished_study_directory(_finished_study_template, tmp_path):
    """A writable copy of `orchestrator/` and `sites/NAME/` after a short study named `trial`."""
    return shutil.copytree(_finished_study_template, tmp_path / "finished")


@pytest.fixture
def separate_unmask_step(monkeypatch):
    """Force the separate unmask step in every sum, as after a dropout."""
    monkeypatch.setattr("carpool_core.secure_aggregation.server._has_no_dropouts", lambda *_: False)
