"""The summary that `carpool demo` prints: approvals read from the homes, and what each party could see."""

from carpool.simulation.results import Simulation
from carpool_datasite.home import SiteHome


def list_approvals(simulation: Simulation) -> list[tuple[object, ...]]:
    """Return a row per site with a receipt: name, sensor count, code digest, grant time, sums, bytes sent."""
    rows: list[tuple[object, ...]] = []
    for result in simulation.sites:
        store = SiteHome(simulation.out / "sites" / result.name).get_study_store(simulation.study.digest)
        if (granted := store.load_grant()) and (receipt := store.load_receipt()):
            grant = granted[0]
            code, time = f"model.py {grant.code[:8]}", f"{grant.time:%H:%M:%S} UTC"
            megabytes = f"{result.bytes_sent / 1e6:.1f} MB"
            rows.append((result.name, len(result.sensors), code, time, receipt.sums, megabytes))
    return rows


def describe_visibility(simulation: Simulation) -> list[tuple[str, str]]:
    """Return (party, description of the data that it could see) for each role."""
    upload_kb = simulation.metrics["upload_bytes"] / 1000
    min_survivors = min(result.survivors for result in simulation.run.rounds)
    visibility = {
        "each site": f"Its own readings, the model, and each round's average over {min_survivors} sites. "
        "No other site's update.",
        "the orchestrator": f"{upload_kb:,.0f} kB of ciphertext a site and round, which it added up without a key; "
        "rounded sample counts; and what the policies release: pooled errors and one coarse point per site. "
        "Not the model.",
        "the relay": "Who sent how much to whom. Every message was encrypted.",
        "an auditor": "Signed logs of each decision and each use of data. No readings and no sensor ids.",
    }
    return list(visibility.items())
