"""`carpool site results` at a site that is not serving."""

import json

from carpool_datasite.home import SiteHome
from tests.support.commands import run_cli


def test_results_build_missing_model_and_label_each_error(finished_study_directory):
    site = SiteHome(finished_study_directory / "sites" / "alder")
    store = site.find_study_store("trial")
    for path in (store.model_path, store.results_path):
        path.unlink(missing_ok=True)
    (record,) = json.loads(run_cli("site", "results", "--json", home=site.root).stdout)
    output = run_cli("site", "results", home=site.root).stdout

    assert store.model_path.exists()
    assert record["test"].keys() == {"federated", "local", "persistence", "seasonal"}
    assert (bool(record["model_source"]), record["model_failure"]) == (True, None)
    assert f"{record['test']['local']['mae']:.3f}" in output
    assert f"measured on the private copy: {record['own_validation_error']:.3f} here" in output
    assert "This site's model is built from" in output
