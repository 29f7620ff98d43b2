import msgpack
import numpy as np
import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import ForecastsShared, ForecastsWithdrawn
from carpool_core.transport.messages import unpack_record
from carpool_datasite.sharing.messages import MAX_DATASETS, MAX_SENSORS, ForecastsUpdate
from carpool_datasite.sharing.permissions import check_sharing
from carpool_datasite.sharing.status import get_sharing_status
from carpool_policy.agreements import AGREEMENTS, render_agreement
from carpool_policy.description import describe_policy
from carpool_policy.schema import parse_policy


def pack_update(sensor_count=1, dataset_count=1, step_count=1, grid=(), **changes):
    size = sensor_count * step_count
    arrays = {"values": bytes(12 * size), "model_mask": bytes(size), "reading_times": bytes(8 * sensor_count)}
    dataset = {
        "measure": "flow",
        "unit": "vehicles",
        "interval": 900,
        "timezone": "Europe/Berlin",
        "model_coverage": (0.8, 10),
        "usual_coverage": None,
        "positions": bytes(16 * sensor_count),
        "current": {"start": 0, "step_count": step_count, **arrays, **dict(grid)},
        "latest": None,
    }
    datasets = [dataset | changes] * dataset_count
    return msgpack.packb({"share": "a" * 32, "nonce": "b" * 32, "made_at": 0, "datasets": datasets})


def test_largest_update_fits_in_a_message():
    grid = msgpack.unpackb(pack_update(MAX_SENSORS, step_count=12))["datasets"][0]["current"]
    content = pack_update(MAX_SENSORS, MAX_DATASETS, 12, latest=grid)
    assert len(content) <= ForecastsUpdate.max_bytes
    assert len(unpack_record(ForecastsUpdate, content).datasets[-1].get_positions()) == MAX_SENSORS


@pytest.mark.parametrize(
    "changes",
    [
        {"sensor_count": 0},
        {"sensor_count": MAX_SENSORS + 1},
        {"sensor_count": MAX_SENSORS, "step_count": 13},
        {"dataset_count": MAX_DATASETS + 1},
        {"positions": np.array([91.0, 0]).tobytes()},
        {"positions": np.array([np.nan, 0]).tobytes()},
        {"positions": bytes(32)},
        {"positions": bytes(15)},
        {"unit": "=1+1"},
        {"timezone": "Europe"},
        {"timezone": "Nowhere/City"},
        {"interval": 0},
        {"model_coverage": (float("nan"), 1)},
        {"grid": {"values": np.array([np.inf, 0, 0], "<f4").tobytes()}},
        {"grid": {"model_mask": b""}},
        {"grid": {"start": 2**62}},
        {"grid": {"reading_times": np.array([2**62]).tobytes()}},
    ],
)
def test_malformed_update_is_rejected(changes):
    with pytest.raises(ValueError, match="validation error"):
        unpack_record(ForecastsUpdate, pack_update(**changes))


@pytest.mark.parametrize("name", AGREEMENTS)
def test_agreements_share_nothing_and_opting_in_is_explained(name):
    content = render_agreement(name, "a controller", {"sites": ["alder"]})
    for text in (content, content.partition(b"[sharing]")[0]):
        assert describe_policy(parse_policy(text, name))["sharing"].startswith("No forecast is shared")
    with pytest.raises(CarpoolError, match="give the sensors"):
        parse_policy(content.replace(b"partners = []", b'partners = ["alder"]'), name)
    policy = parse_policy(content.replace(b"partners = []", b'sensors = "all"\npartners = ["alder"]'), name)
    assert "close to the readings" in (text := describe_policy(policy)["sharing"])
    assert "outside the privacy guarantee" in text


def test_status_names_what_has_no_effect_and_the_log_has_no_sensor_id(pair):
    sensor = pair.table.sensor_ids[0]
    pair.set_sharing(partners=["alder", "nobody"], sensors=[sensor, "typo"])
    status = get_sharing_status(pair.owner)
    assert [(item.partner, item.sensors) for item in status.outgoing] == [("alder", 1)]
    assert status.problems == ("nobody is not a trusted site", "No active model may forecast 'typo'")
    assert sensor.encode() not in pair.owner.read_policy().serialized


def test_auditor_reports_sharing_against_the_policy(pair):
    site, cards = pair.owner, {card.name: card.id for card in pair.owner.trusted.load_cards().values()}
    pair.set_sharing(partners=["alder"], sensors=list(pair.table.sensor_ids[:1]))
    with site.lock_decisions():
        [permission] = check_sharing(site).datasets
    allowed, event = permission.authorization, ForecastsShared(partner=cards["alder"], share="a", sensors=1)
    other_scope = permission.scope.replace(sensors=(site.keys.pseudonymize(pair.table.sensor_ids[1]),))
    allowed.log_events(event)
    allowed.log_events(event.replace(partner=cards["cedar"]))
    allowed.with_action(scope=other_scope).log_events(event)
    allowed.log_events(event.replace(sensors=2))
    site.log.append(ForecastsWithdrawn(partner=cards["alder"], share="a"))
    allowed.log_events(event)
    site.log.append(event.replace(share="b"))
    expected = ["sharing.partners", "sharing.sensors", "other sensors", "had withdrawn", "no grant"]
    for text, finding in zip(expected, verify_logs(site.root).findings, strict=True):
        assert text in finding.why
