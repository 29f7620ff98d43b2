"""The outcomes of a job that a scheduler must tell apart from other failures."""

from typing import ClassVar

from carpool_core.errors import CarpoolError


class JobError(CarpoolError):
    """A failure for which a command exits with its own `exit_code`."""

    exit_code: ClassVar[int]


class NoNewDataError(JobError):
    """The sites list no day after those of the last model. Nothing was submitted."""

    exit_code = 3


class JobTimeoutError(JobError):
    """The whole job's timeout expired. The study can be resumed."""

    exit_code = 4


class TooFewSitesError(JobError):
    """Denials and revocations have left fewer sites than a sum needs."""

    exit_code = 5


class TrainingFailedError(JobError):
    """A retrain diverged, or was closed before its first round."""

    exit_code = 6
