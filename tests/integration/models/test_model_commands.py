from datetime import datetime

import pytest

import carpool
from carpool_core.errors import CarpoolError
from carpool_datasite.models.evaluation import evaluate_models
from carpool_datasite.models.results import load_test_errors
from tests.support.commands import run_cli, run_cli_expecting_error


async def test_evaluation_of_the_test_period_equals_the_results(site, fork_server):
    site.deliver_studies("fair", "good", "coarse")
    evaluation = await evaluate_models(site.home, fork_server)

    assert [(model.study, model.active) for model in evaluation.models] == [
        ("fair", False),
        ("good", True),
        ("coarse", False),
    ]
    assert evaluation.notes == ()
    for model in evaluation.models:
        expected = load_test_errors(site.stores[model.study])
        assert list(model.errors) == ["federated", "local", "persistence", "seasonal"]
        for name in ("federated", "local", "persistence"):
            assert model.errors[name].scored == expected[name].scored
            assert model.errors[name].mae == pytest.approx(expected[name].mae, rel=1e-4)


async def test_evaluation_rejects_an_empty_period_and_skips_a_damaged_model(site, fork_server):
    site.deliver_studies("fair", "good")
    site.stores["good"].model_path.write_bytes(b"damaged")
    evaluation = await evaluate_models(site.home, fork_server)
    assert ([model.study for model in evaluation.models], len(evaluation.notes)) == (["fair"], 1)
    early, late = datetime(1990, 1, 1), datetime(2190, 1, 1)
    for start, end, message in ((late, None, "no readings"), (None, early, "no readings"), (late, early, "not before")):
        with pytest.raises(CarpoolError, match=message):
            await evaluate_models(site.home, fork_server, start=start, end=end)


def test_commands_list_promote_roll_back_and_evaluate(site):
    home = site.home.root
    assert site.run_json("models") == []
    assert {sensor["dataset"] for sensor in site.run_json("sensors")} == {"flow", "bikes"}
    site.deliver_studies("fair", "bad", "bikes")
    output = run_cli("site", "models", home=home).stdout
    assert all(text in output for text in ("not better", "flow: live MAE", "`carpool site forecast` uses flow"))
    assert "is the active model of flow" in run_cli("site", "promote", "bad", home=home).stdout
    assert "--dataset" in run_cli_expecting_error("site", "rollback", home=home)
    assert run_cli("site", "rollback", "--dataset", "flow", home=home).stdout.startswith("fair")
    assert carpool.forecast(home, dataset="bikes", as_of="latest").study == "bikes"

    day = site.stores["fair"].load_submitted_study().spec.data.validation_from.date()
    evaluation = site.run_json("evaluate", "--from", day, "--to", day, "--study", "bad")
    (model,) = evaluation["models"]
    reading_count = next(row.reading_count for row in site.home.store.get_coverage("flow") if row.day == day)
    assert model["trained_on_period"]
    assert model["errors"]["federated"]["scored"] == reading_count * model["horizon"]
    assert "usual value" in run_cli("site", "evaluate", "--dataset", "bikes", home=home).stdout
