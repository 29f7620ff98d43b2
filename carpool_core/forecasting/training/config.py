"""Training hyperparameters, which data owners approve together with the code."""

import math

from pydantic import BaseModel, ConfigDict, Field, field_validator

FEATURES_VERSION = 2


class TrainingConfig(BaseModel):
    """The `[training]` table of study.toml. Stored studies rely on these defaults; `TEMPLATES` has the recipes."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    features_version: int = Field(1, ge=1, description="The version of model.py's inputs")
    rounds: int = Field(80, ge=1, le=100_000, description="The maximum number of rounds")
    local_steps: int = Field(10, ge=1, le=2_000, description="Batches a site trains on in a round")
    batch_size: int = Field(128, ge=1, le=4_096, description="Windows in a batch")
    learning_rate: float = Field(4e-3, gt=0, le=10, description="The sites' initial learning rate")
    final_rate_share: float = Field(0.02, ge=0, le=1, description="The final learning rate divided by the initial one")
    outer_momentum: float = Field(0.7, ge=0, le=0.99, description="Nesterov momentum of the average; 0 disables it")
    patience: int = Field(20, ge=1, le=100_000, description="Stop after this many rounds without a lower error")
    update_bound: float = Field(1.0, ge=1e-6, le=1_000, description="A site's maximum change to a weight in a round")
    validation_windows: int = Field(512, ge=1, le=65_536, description="Windows a site validates on in each round")
    fine_tune_steps: int = Field(60, ge=0, le=2_000, description="Final batches at each site, kept if the error falls")
    local_baseline: bool = Field(True, description="Each site also trains alone, and keeps the best forecast")

    @field_validator("features_version")
    @classmethod
    def _validate_features_version(cls, version: int) -> int:
        if version > FEATURES_VERSION:
            raise ValueError(f"version {version} of the inputs needs a newer carpool")
        return version

    def get_learning_rate(self, round_count: int) -> float:
        """Return the sites' learning rate after `round_count` rounds of cosine annealing."""
        cosine_factor = (1 + math.cos(math.pi * min(round_count / self.rounds, 1))) / 2
        return self.learning_rate * (self.final_rate_share + (1 - self.final_rate_share) * cosine_factor)


RNN_TRAINING_CONFIG = TrainingConfig(
    features_version=2, local_steps=4, batch_size=448, learning_rate=0.01, validation_windows=256, fine_tune_steps=120
)
"""The recipe of the `lstm` and `gru` templates."""

PAPER_TRAINING_CONFIG = TrainingConfig(learning_rate=0.3, final_rate_share=1, outer_momentum=0, fine_tune_steps=0)
"""Plain FedAvg with a constant learning rate and no fine-tuning, for the `paper` template."""
