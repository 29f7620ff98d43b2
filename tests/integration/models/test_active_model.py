import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.errors import CarpoolError
from carpool_datasite.approval.attribution import build_attribution
from carpool_datasite.approval.decisions import revoke_study
from carpool_datasite.models.promotion import promote_model, roll_back_model
from carpool_datasite.models.results import load_results
from carpool_datasite.models.status import list_active_models, list_models
from tests.support.federation import read_log_entries

OWNER = build_attribution("the owner")


def list_logged_changes(site):
    names = {store.digest: name for name, store in site.stores.items()}
    entries = read_log_entries(site.home, "models_reviewed")
    return [(names[change["study"]], change["cause"]) for entry in entries for change in entry["data"]["changes"]]


async def test_only_a_lower_error_takes_over(site, get_forecast):
    for study, expected in (("fair", "fair"), ("bad", "fair"), ("good", "good")):
        site.deliver_studies(study)
        assert (await get_forecast()).study == expected

    assert site.get_states() == {"fair": "previous", "bad": "not better", "good": "active"}
    assert list_logged_changes(site) == [("fair", "first model"), ("good", "lower error")]
    _, bad, good = (model.comparison for model in list_models(site.home))
    assert good.mae < good.active_mae == bad.active_mae < bad.mae
    assert (await get_forecast(study="bad")).study == "bad"


async def test_candidate_waits_for_readings_that_it_was_not_trained_on(site, get_forecast):
    site.deliver_studies("fair", "late")
    assert (await get_forecast()).study == "fair"
    assert list_active_models(site.home)[0].waiting_count == 1
    site.append_days(0.5)
    assert (await get_forecast()).study == "fair"
    site.append_days(0.5)
    assert (await get_forecast()).study == "late"
    assert list_models(site.home)[1].comparison.start == site.stores["late"].load_submitted_study().spec.data.test_from


@pytest.mark.parametrize(("active", "candidate", "reason"), [("fair", "coarse", "step"), ("good", "late", "horizon")])
async def test_other_step_or_shorter_horizon_needs_the_owner(site, get_forecast, active, candidate, reason):
    site.deliver_studies(active, candidate)
    site.append_days(2)
    assert (await get_forecast()).study == active
    model = list_models(site.home)[1]
    assert model.state == "incompatible"
    assert reason in model.detail
    await promote_model(site.home, candidate, OWNER)
    assert (await get_forecast()).study == candidate


@pytest.mark.parametrize(("source", "rounds"), [("untrained", 1), ("final", 0)], ids=["diverged", "no round"])
async def test_untrained_model_is_not_activated_even_as_the_first(site, get_forecast, source, rounds):
    site.deliver_studies("good")
    store = site.stores["good"]
    load_results(store).replace(source=source).save(store.results_path)
    store.load_progress().replace(rounds=rounds).save(store.progress_path)
    with pytest.raises(CarpoolError, match="No model is active for flow"):
        await get_forecast()
    assert site.get_states() == {"good": "untrained"}


async def test_owner_choice_is_undone_only_by_a_later_study(site, get_forecast):
    site.deliver_studies("fair", "bad", "late")
    await promote_model(site.home, "bad", OWNER)
    site.append_days(2)
    assert (await get_forecast()).study == "bad"
    site.deliver_studies("good")
    assert (await get_forecast()).study == "good"
    for expected in ("bad", "fair"):
        roll_back_model(site.home, None, OWNER)
        site.append_days(1)
        assert (await get_forecast()).study == expected

    with pytest.raises(CarpoolError, match="No model was active before fair"):
        roll_back_model(site.home, None, OWNER)
    assert site.get_states() == {"fair": "active", "bad": "rolled back", "good": "rolled back", "late": "superseded"}
    entries = [entry["data"] for entry in read_log_entries(site.home, "model_activated")]
    assert [(entry["action"], entry["attribution"]["by"]) for entry in entries] == [
        (action, "the owner") for action in ("promote", "rollback", "rollback")
    ]
    assert verify_logs(site.home.root.parent.parent).findings == []


async def test_revocation_falls_back_to_the_previous_model(site, get_forecast):
    site.deliver_studies("fair", "bad", "good", "bikes")
    assert (await get_forecast()).study == "good"
    revoke_study(site.home, "good")
    assert (await get_forecast()).study == "fair"
    with pytest.raises(CarpoolError, match="revoked"):
        await promote_model(site.home, "good", OWNER)
    revoke_study(site.home, "fair")
    with pytest.raises(CarpoolError, match=r"No model is active for flow: .* is revoked"):
        await get_forecast()


async def test_second_dataset_does_not_change_the_default(site, get_forecast):
    site.deliver_studies("bikes")
    assert (await get_forecast()).notes == ()
    site.deliver_studies("fair")  # requested earlier, and finished later
    forecast = await get_forecast()
    assert (forecast.dataset, forecast.notes) == ("bikes", ("This is the forecast of bikes. Use --dataset for flow",))
    assert forecast.to_frame()["time"].tolist() == [row.time for row in forecast.rows]
    assert (await get_forecast(dataset="flow")).study == "fair"
    with pytest.raises(CarpoolError, match="not of bikes"):
        await get_forecast(study="fair", dataset="bikes")
    with pytest.raises(CarpoolError, match="--dataset"):
        roll_back_model(site.home, None, OWNER)
    for make_default, expected in ((False, "bikes"), (True, "flow")):
        await promote_model(site.home, "fair", OWNER, make_default)
        assert (await get_forecast()).dataset == expected


async def test_home_of_format_version_1_keeps_its_newest_model(site, get_forecast):
    site.deliver_studies("fair", "bad")
    for name in ("fair", "bad"):
        site.stores[name].results_path.unlink()
    assert (await get_forecast()).study == "bad"
    assert list_logged_changes(site) == [("bad", "upgrade")]
    assert roll_back_model(site.home, None, OWNER).request.name == "fair"


async def test_promotion_waits_for_a_pending_build(site):
    site.deliver_studies("fair", "bad")
    site.stores["bad"].model_path.unlink()
    assert site.get_states()["bad"] == "building"
    await promote_model(site.home, "bad", OWNER)
    assert site.get_states() == {"fair": "previous", "bad": "active"}
