"""Time of a round with 8 sites and 51,212 parameters, excluding training, by step and by relay."""

import asyncio
import time

import numpy as np

from benchmarks.deployment import PARAMETER_COUNT
from benchmarks.idle_study import measure_idle_rounds
from carpool_core.secure_aggregation.encoding import VectorEncoding
from carpool_core.secure_aggregation.hazmat import bfv
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_core.worker.host.trainer import EXECUTOR_MODULE

SITE_COUNT = 8
STEP_LABELS = {
    "share": "collect the remaining key shares",
    "upload": "mask, encrypt, add",
    "agree": "agree on survivors, give shares",
    "apply": "decrypt, apply, share next keys",
}


def time_baseline_encryption() -> float:
    """Return TenSEAL's CPU seconds for one round, without masks, signatures, logs or messages."""
    cipher, slot_count = (
        bfv.BfvCipher(bfv.generate_secret_key()),
        VectorEncoding(PARAMETER_COUNT, statistic_count=4).slot_count,
    )
    values, min_seconds = (np.random.default_rng(0).integers(bfv.PRIME, size=slot_count, dtype=np.uint64), float("inf"))
    for _ in range(5):
        start_time, accumulator = time.process_time(), bfv.CiphertextAccumulator(slot_count)
        for _ in range(SITE_COUNT):
            accumulator.add(cipher.encrypt(values))
        blocks = accumulator.subtract_masks(values)
        for _ in range(SITE_COUNT):
            cipher.decrypt(blocks)
        min_seconds = min(min_seconds, time.process_time() - start_time)
    return min_seconds


async def main() -> None:
    fork_server = await ForkServerClient.start(EXECUTOR_MODULE)
    try:
        filesystem = await measure_idle_rounds(fork_server, SITE_COUNT, PARAMETER_COUNT, 40)
        nats = await measure_idle_rounds(fork_server, SITE_COUNT, PARAMETER_COUNT, 40, "nats")
        delayed_nats = await measure_idle_rounds(fork_server, SITE_COUNT, PARAMETER_COUNT, 5, "nats", delay=0.05)
    finally:
        await fork_server.close()
    baseline_seconds, cpu_seconds = (
        time_baseline_encryption(),
        filesystem.orchestrator_cpu + SITE_COUNT * filesystem.site_cpu,
    )

    print(f"round over a directory relay     {filesystem.seconds:6.3f} s")
    step_seconds = {label: filesystem.step_seconds[step] for step, label in STEP_LABELS.items()}
    for label, seconds in (
        step_seconds | {"unmask, save, publish": filesystem.seconds - sum(step_seconds.values())}
    ).items():
        print(f"  {label:32} {seconds:6.3f} s {seconds / filesystem.seconds:4.0%}")
    cpu_ratio = cpu_seconds / baseline_seconds
    print(f"CPU, all parties                 {cpu_seconds:6.3f} s, {cpu_ratio:.1f} times bare TenSEAL's")
    print(
        f"upload a site                    {filesystem.upload_bytes:,} bytes, "
        f"{filesystem.upload_bytes / PARAMETER_COUNT:.2f} a parameter"
    )
    for label, metrics in (("over NATS with TLS", nats), ("and 50 ms each way on each link", delayed_nats)):
        print(f"{label:32} {metrics.seconds:6.3f} s, {metrics.seconds / filesystem.seconds:.2f} times the directory's")


if __name__ == "__main__":
    asyncio.run(main())
