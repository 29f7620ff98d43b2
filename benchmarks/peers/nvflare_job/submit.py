"""Build and submit NVFlare's FedAvg recipe with shorter poll intervals. Runs in NVFlare's environment."""

import json
import sys
import tempfile
import time
from pathlib import Path

from nvflare.fuel.flare_api.flare_api import new_secure_session
from parts import FlatModel, UploadSizeFilter

POLL_INTERVAL_SECONDS = 0.05  # defaults: 2 s between a site's requests, 0.5 s between server checks


def export_job(directory, site_count, parameter_count, encrypted):
    """Export the job to `directory`, and return the job's path."""
    if encrypted:
        from nvflare.app_opt.pt.recipes.fedavg_he import FedAvgRecipeWithHE as Recipe
    else:
        from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe as Recipe

    recipe = Recipe(
        name="idle",
        model=FlatModel(parameter_count),
        min_clients=site_count,
        num_rounds=4000,
        train_script="client.py",
        server_memory_gc_rounds=0,
    )
    recipe.add_client_output_filter(UploadSizeFilter(), tasks=["train"])
    recipe.add_server_config({"server": {"task_request_interval": POLL_INTERVAL_SECONDS}})
    recipe.export(directory)

    (config_path,) = Path(directory).rglob("config_fed_server.json")
    config = json.loads(config_path.read_text())
    config["workflows"][0]["args"]["task_check_period"] = POLL_INTERVAL_SECONDS
    config_path.write_text(json.dumps(config))
    return str(Path(directory, "idle"))


def main(site_count, parameter_count, protection, kit_directory):
    with tempfile.TemporaryDirectory() as directory:
        job_directory = export_job(directory, int(site_count), int(parameter_count), protection == "he")
        session = new_secure_session(Path(kit_directory).name, kit_directory, timeout=300)
        # Wait for every site: a job submitted while one is missing is postponed by ten seconds.
        while len(session.get_system_info().client_info) < int(site_count):
            time.sleep(0.1)
        session.submit_job(job_directory)
        session.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
