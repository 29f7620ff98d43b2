from types import SimpleNamespace

import pytest

from carpool_datasite.protocol import aggregate_handler
from carpool_datasite.queries.training import TrainingHandler


@pytest.fixture
def observed(monkeypatch):
    """`sums` that the member birch decrypts and, as ground truth, `updates` as (site name, values)."""
    record = SimpleNamespace(sums=[], updates=[])
    decrypt_sum, compute_contribution = aggregate_handler.decrypt_sum, TrainingHandler.compute_contribution

    def record_sum(identity, *arguments):
        total = decrypt_sum(identity, *arguments)
        if identity.cards[identity.site].name == "birch":
            record.sums.append(total)
        return total

    async def record_update(handler, *arguments):
        contribution = await compute_contribution(handler, *arguments)
        record.updates.append((handler.context.site.card.name, contribution.values))
        return contribution

    monkeypatch.setattr(aggregate_handler, "decrypt_sum", record_sum)
    monkeypatch.setattr(TrainingHandler, "compute_contribution", record_update)
    return record
