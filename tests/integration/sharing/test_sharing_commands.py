import csv
import json
import re
import subprocess
from contextlib import contextmanager

import httpx

from carpool_datasite.api.tokens import TokenStore
from carpool_datasite.home import SiteHome
from carpool_datasite.sharing.copies import list_copy_owners
from tests.integration.ingestion.http_helpers import join_private_relay
from tests.support.commands import CLI_PATH, build_environment, run_cli, run_cli_expecting_error, wait_until


@contextmanager
def serve_in_subprocess(site, *options):
    """Run `carpool site serve`, and yield the file with its output."""
    path, command = site.root.with_suffix(".txt"), [CLI_PATH, "site", "serve", *options]
    with (
        path.open("w") as output,
        subprocess.Popen(command, env=build_environment(site.root), stdout=output, stderr=output) as process,
    ):
        try:
            yield path
        finally:
            process.terminate()
    assert "Traceback" not in path.read_text()


def test_site_without_readings_or_model_uses_a_partners_forecasts(pair):
    owner, home = pair.owner, pair.owner.root.with_name("cabs")
    run_cli("init", "site", "cabs", home=home)
    join_private_relay(partner := SiteHome(home))
    partner.trusted.add_cards([owner.card])
    owner.trusted.add_cards([partner.card])
    run_cli("site", "policy", "--use", "city-consortium", home=home)
    pair.set_sharing(partners=["cabs"], sensors="all")
    assert "outside the privacy guarantee" in " ".join(run_cli("site", "policy", home=owner.root).stdout.split())
    latitude, longitude = pair.table.positions[0].tolist()
    command = ("site", "forecast", "--lat", latitude, "--lon", longitude)
    headers = {"Authorization": f"Bearer {TokenStore(partner).add_token('dashboard')}"}

    with serve_in_subprocess(owner), serve_in_subprocess(partner, "--api", "0") as output_path:
        wait_until(lambda: list_copy_owners(partner))
        result = run_cli(*command, home=home)
        assert result.stdout.startswith("Shared by birch")
        assert re.search(r"birch's forecast for a sensor 0.00 km away. It is \d+ seconds? old", result.stderr)
        status = json.loads(run_cli("site", "sharing", "--json", home=home).stdout)
        assert [(item["owner"], item["sensors"]) for item in status["incoming"]] == [("birch", 3)]

        url = re.search(r"http://[\d.:]+", output_path.read_text())[0] + f"/v1/forecasts?lat={latitude}&lon={longitude}"
        with httpx.Client(headers=headers, trust_env=False, timeout=60) as client:
            assert client.get(url).json()["partner"]["name"] == "birch"
            rows = list(csv.DictReader(client.get(f"{url}&as_of=latest&format=csv").text.splitlines()))
            assert [(row["partner"], row["source"]) for row in rows] == [("birch", "model")] * 4
            run_cli("untrust", "cabs", home=owner.root)
            wait_until(lambda: not list_copy_owners(partner))
            assert client.get(url).status_code == 404
        assert "No study has left a model" in run_cli_expecting_error(*command, home=home)
