"""Released errors give no reading, even without noise, whatever the periods and rosters of the approved studies."""

from dataclasses import replace

import numpy as np
import pytest

from carpool_core.common.time import to_datetime
from carpool_core.errors import CarpoolError
from carpool_core.queries.evaluation import EvaluationQuery
from carpool_core.queries.rounding import round_count, round_ratio
from tests.support.federation import NO_NOISE, FederationFixture, build_fast_draft, edit_policy
from tests.support.malicious_operator import open_operator

STEPS_PER_DAY = 96
ONE_ROUND = {"rounds": 1, "local_baseline": False, "fine_tune_steps": 0}
TARGET_ROW = 23 * STEPS_PER_DAY + 33  # 08:15 on the last day


def build_federation(tmp_path, fork_server_fd, **options):
    """Return a federation without noise, in which alder offers one sensor."""
    federation = FederationFixture.build(tmp_path, fork_server_fd, day_count=24, policy=NO_NOISE, **options)
    edit_policy(federation.sites[0], '# sensors = ["a", "b"]', f'sensors = ["{federation.table.sensor_ids[0]}"]')
    return federation


async def run_with_periods(federation, approvers=None, horizon=4, **rows):
    """Run a study whose data dates, given by name, are the times of these `rows` of the table."""
    table = federation.table
    data = build_fast_draft(table, federation.partition).spec.data.model_dump() | {"horizon": horizon}
    data |= {key: to_datetime(int(table.times[0]) + row * table.interval, None) for key, row in rows.items()}
    store = await federation.submit_and_approve(approvers, data=data, training=ONE_ROUND)
    return await federation.run_study(store)


def estimate_reading(larger_total, smaller_total, horizon):
    """Return the reading that would explain the difference of two sums' persistence errors."""
    difference = (larger_total.statistics - smaller_total.statistics)[:-1].reshape(3, 5, horizon)
    _, absolute, _, percentage, _ = difference[1]
    return 100 * absolute.sum() / percentage.sum()


async def test_one_step_test_period_releases_nothing(tmp_path, fork_server_fd, observed):
    async with build_federation(tmp_path, fork_server_fd).serve() as federation:
        run_state = await run_with_periods(federation, test_from=TARGET_ROW, end=TARGET_ROW + 1)

    assert run_state.test == {}
    assert len(observed.sums) == 2 and not observed.sums[-1].statistics.any()


async def test_test_periods_that_differ_by_one_step_give_the_same_errors(tmp_path, fork_server_fd, observed):
    periods = {"validation_from": 12 * STEPS_PER_DAY, "test_from": 15 * STEPS_PER_DAY + 7, "end": TARGET_ROW}
    async with build_federation(tmp_path, fork_server_fd).serve() as federation:
        first = await run_with_periods(federation, **periods)
        second = await run_with_periods(federation, **periods | {"end": TARGET_ROW + 1})
        third = await run_with_periods(federation, **periods | {"test_from": periods["test_from"] - 1})

    assert first.test["persistence"] == second.test["persistence"] == third.test["persistence"]
    baseline_sums = [total.statistics[:-1].reshape(3, -1)[1] for total in observed.sums[1::2]]
    assert np.array_equal(baseline_sums[0], baseline_sums[1]) and np.array_equal(baseline_sums[0], baseline_sums[2])
    for metrics in first.test.values():
        ratios = [metrics.mae, metrics.rmse, metrics.mape, *metrics.mae_by_step]
        assert (list(map(round_ratio, ratios)), round_count(metrics.scored)) == (ratios, metrics.scored)
    assert first.validation_errors == list(map(round_ratio, first.validation_errors)) != []


async def test_member_cannot_isolate_a_day_that_has_one_reading(tmp_path, fork_server_fd, observed):
    def keep_one_reading_on_last_day(table):
        values = table.values.copy()
        values[23 * STEPS_PER_DAY + 1 :] = np.nan
        values[23 * STEPS_PER_DAY, 1:] = np.nan
        values[23 * STEPS_PER_DAY, 0] = 90
        values[-1, 1] = 0  # completes the day at alder without any forecast origin
        return replace(table, values=values)

    federation = FederationFixture.build(
        tmp_path, fork_server_fd, transform_table=keep_one_reading_on_last_day, day_count=24, policy=NO_NOISE
    )
    periods = {"validation_from": 12 * STEPS_PER_DAY, "test_from": 15 * STEPS_PER_DAY}
    async with federation.serve():
        await run_with_periods(federation, **periods, end=24 * STEPS_PER_DAY)
        await run_with_periods(federation, **periods, end=23 * STEPS_PER_DAY)

    with np.errstate(all="ignore"):
        assert estimate_reading(observed.sums[1], observed.sums[3], horizon=4) != pytest.approx(90, abs=10)


async def test_site_contributes_test_errors_once(tmp_path, fork_server_fd):
    async with FederationFixture.build(tmp_path, fork_server_fd, day_count=24).serve() as federation:
        store = await federation.submit_and_approve(training=ONE_ROUND)
        async with open_operator(federation, store) as operator:
            await operator.wait_for_epoch()
            await operator.runner.training.run_remaining_rounds()
            await operator.runner.evaluation.finalize_and_evaluate()
            run_state = operator.runner.run_state
            assert run_state.test["persistence"].mae
            assert await operator.run_sum([1, 2, 3], EvaluationQuery(), bytes.fromhex(run_state.state)) is None


async def test_one_step_validation_period_releases_nothing(tmp_path, fork_server_fd, observed):
    async with build_federation(tmp_path, fork_server_fd).serve() as federation:
        run_state = await run_with_periods(federation, validation_from=TARGET_ROW, test_from=TARGET_ROW + 1)

    assert run_state.validation_errors == []
    assert not observed.sums[0].statistics.any()


async def test_sites_do_not_train_on_a_few_windows(tmp_path, fork_server_fd, observed):
    async with build_federation(tmp_path, fork_server_fd).serve() as federation:
        with pytest.raises(CarpoolError, match="Fewer than 3 sites can contribute: alder, birch, cedar and dogwood"):
            await run_with_periods(federation, start=200, validation_from=203)

    assert observed.updates == []
