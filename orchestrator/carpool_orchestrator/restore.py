"""What a restored orchestrator does before it may run studies again."""

import math
import time

from carpool_orchestrator.home import OrchestratorHome
from carpool_orchestrator.models import SequenceCounters

_MAX_HANDSHAKES_PER_SECOND = 10


def recover_orchestrator(orchestrator: OrchestratorHome) -> list[str]:
    """Make each unfinished study skip the epochs that the lost home may have used, and catch up from its sites.

    Return the operator's instructions.
    """
    instructions = ["Repeat any removal of a card made since then, and submit later studies again under new names."]
    for store in orchestrator.list_study_stores():
        if (run := store.load_run_state()).phase != "closed":
            # A bound that grows with time also holds for a second restore of the same backup.
            skipped_count = math.ceil(max(time.time() - run.submitted.timestamp(), 1) * _MAX_HANDSHAKES_PER_SECOND)
            counters = SequenceCounters.load_optional(store.counters_path) or SequenceCounters()
            counters.replace(epoch=counters.epoch + skipped_count, is_restored=True).save(store.counters_path)
            instructions.append(f"{store} is unfinished: `carpool study run` continues from the sites' latest state.")
    return instructions
