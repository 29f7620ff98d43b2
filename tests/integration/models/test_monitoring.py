import pytest

from carpool_core.common.task_group import run_in_background
from carpool_core.common.time import to_datetime
from carpool_core.timeseries.storage.store import ErasureFilter
from carpool_datasite.data import operations
from carpool_datasite.models import builder
from carpool_datasite.models.monitor import ModelMonitor
from carpool_datasite.models.results import SiteResults, load_results
from carpool_datasite.models.status import list_active_models, list_models
from tests.support.federation import read_log_entries, wait_until


def get_accuracy(site):
    return list_active_models(site.home)[0].accuracy


async def test_serving_site_flags_drift_as_readings_arrive(site, service, monkeypatch):
    monkeypatch.setattr("carpool_datasite.models.monitor._IDLE_RATIO", 0)
    site.deliver_studies("good")
    async with run_in_background(service.run_monitor()):
        before = await wait_until(lambda: get_accuracy(site))
        assert not list_active_models(site.home)[0].accuracy.drift
        site.append_days(2, factor=3)
        after = await wait_until(lambda: get_accuracy(site).end > before.end and get_accuracy(site))

    assert before.mae == pytest.approx(before.test_mae, rel=0.1)
    assert before.coverage == pytest.approx(0.8, abs=0.15)
    assert after.mae > 1.5 * before.mae
    assert "error" in after.drift


async def test_erasure_deletes_the_scores_and_keeps_the_active_model(site, fork_server):
    site.deliver_studies("fair", "good")
    await ModelMonitor(site.home, fork_server).update_for_owner(None, is_review=True)
    before = get_accuracy(site)
    operations.erase_readings(site.home, ErasureFilter(start=to_datetime(site.home.store.load("flow").times[-8], None)))

    assert not (site.home.root / "model-scores.json").exists()
    assert [(model.accuracy, model.comparison) for model in list_models(site.home)] == [(None, None)] * 2
    await ModelMonitor(site.home, fork_server).update_for_owner(None, is_review=True)
    assert get_accuracy(site).digest == before.digest
    assert get_accuracy(site).scored < before.scored


def fail_build(store):
    store.model_path.unlink()
    SiteResults(failure="a test's failure").save(store.results_path)


@pytest.mark.parametrize(
    ("candidate", "damage", "expected_state"),
    [
        ("good", lambda store: None, "active"),
        ("bad", lambda store: None, "not better"),
        ("late", lambda store: None, "waiting"),
        ("good", lambda store: store.model_path.write_bytes(b"damaged"), "waiting"),
        ("good", fail_build, "failed"),
    ],
    ids=["takes over", "loses", "waits", "scoring fails", "build fails"],
)
async def test_log_length_does_not_depend_on_the_outcome(
    site, service, get_forecast, candidate, damage, expected_state
):
    entry_count, preloaded = len(read_log_entries(site.home)), []

    def list_new_kinds():
        return [entry["kind"] for entry in read_log_entries(site.home)[entry_count:]]

    async def preload_and_record():
        await service._preload_default_model()
        preloaded.append(True)

    site.deliver_studies("fair", candidate)
    damage(site.stores[candidate])
    async with run_in_background(service._monitor.run(preload_and_record)):
        await wait_until(lambda: preloaded)
        assert site.get_states()[candidate] == expected_state
        assert list_new_kinds() == ["models_reviewed"]
        # It was logged before the comparison, so its time does not depend on the worker either.
        changes = read_log_entries(site.home)[-1]["data"]["changes"]
        assert [change["cause"] for change in changes] == ["first model"]
        await get_forecast()
        await get_forecast()
    assert list_new_kinds() == ["models_reviewed", "models_reviewed", "data_read", "forecast", "forecast"]


async def test_unexpected_build_error_is_recorded_and_not_raised(site, fork_server, monkeypatch):
    monkeypatch.setattr(builder, "_train_and_score", lambda *_: 1 / 0)
    site.deliver_studies("good")
    (store := site.stores["good"]).model_path.unlink()
    await builder.wait_for_model(site.home, store, fork_server)
    assert load_results(store).failure == "unexpected ZeroDivisionError"
