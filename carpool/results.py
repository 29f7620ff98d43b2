"""The roles' results, extended to render in a notebook. Each subclass adds no field."""

from dataclasses import dataclass

import pandas as pd

from carpool.frames import build_dataclass_frame, build_error_frame, build_frame
from carpool_auditor.cross_checks.result import LogSummary, VerificationResult
from carpool_core.common.text import format_count
from carpool_core.reporting.notebook import render_result
from carpool_datasite.approval.review import StudyReview
from carpool_datasite.data.importing import StoredImport
from carpool_orchestrator.authoring.dry_run import DryRunResult
from carpool_orchestrator.status import SiteStatus, StudyStatus


@dataclass(frozen=True)
class Outcome:
    """What a change did, with notes on the input that was omitted."""

    summary: str
    notes: list[str]

    def _repr_html_(self) -> str:
        return render_result(self.summary, self.notes)


class AddedData(StoredImport):
    """The result of `Site.add_data`. `warnings` includes the importer's notes."""

    def _repr_html_(self) -> str:
        return render_result(self.summary, self.warnings)


class Review(StudyReview):
    """A request, with the policy's result for each aspect."""

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each aspect: `question`, `answer`, `policy`, `breaches` and `problem`."""
        records = (vars(item) | {"breaches": "; ".join(item.breaches)} for item in self.points)
        return build_frame(records, ["question", "answer", "policy", "breaches", "problem"])

    def _repr_html_(self) -> str:
        verdict = "The policy allows it." if self.allowed else f"NOT ALLOWED: {self.obstacle or self.remedy}"
        code = {
            f"model.py, sha256:{self.code_digest}": self.code,
            f"Changes from the code last approved, in {self.last_approved}": self.diff,
            "study.toml": self.spec,
        }
        lines = [f"Digest: {self.digest}", verdict, f"It cannot run here: {self.problem}." if self.problem else ""]
        return render_result(f"{self.name} is {self.status}", lines, [self.to_frame()], code)


class Status(StudyStatus):
    """A study's state, each site's response and the released errors."""

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each invited site: `name`, `status`, `reason` and `waiting_for`."""
        return build_dataclass_frame(self.sites, SiteStatus)

    def _repr_html_(self) -> str:
        error = self.validation_error
        error_text = "" if error is None else f", validation error {error:g} on the private copies"
        lines = (
            [f"{self.rounds} of at most {format_count(self.most_rounds, 'round')}{error_text}"]
            if self.most_rounds
            else []
        )
        tables = [self.to_frame(), build_error_frame(self.test)]
        if pooled := self.statistics:
            lines.append(f"{pooled.sites} sites, about {pooled.sensors:,} sensors, coverage {pooled.coverage:.1%}")
            tables.append(pd.DataFrame(map(dict, pooled.histogram)))
            tables.append(pd.DataFrame({"hour": range(len(pooled.daily_profile)), "mean": pooled.daily_profile}))
        if self.test or error_text or pooled:
            lines.append("The figures are measured on the sites' private (noisy) copies.")
        return render_result(f"{self.name} ({self.digest[:12]}): {self.state}", lines, tables)


class DryRun(DryRunResult):
    """The result of training on the sites' mock datasets."""

    def to_frame(self) -> pd.DataFrame:
        """Return the `validation_error` before each `round`."""
        errors = self.validation_errors
        return pd.DataFrame({"round": range(1, len(errors) + 1), "validation_error": errors})

    def _repr_html_(self) -> str:
        outcome = f"The model ({self.parameter_count:,} parameters) trains on"
        title = f"{outcome if self.parameter_count else 'The spec suits'} the mocks of {', '.join(self.sites)}"
        lines = [f"Not tried, as it lists no such dataset: {name}" for name in self.unlisted_sites]
        lines.append("On synthetic readings, the errors show only that the code runs.")
        return render_result(title, lines, [self.to_frame()])


class Verification(VerificationResult):
    """The result of an audit. It is true only if there are no findings."""

    def __bool__(self) -> bool:
        return self.ok

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each log, with the keys of `logs` in `audit verify --json`."""
        return build_dataclass_frame(self.logs, LogSummary)

    def _repr_html_(self) -> str:
        lines = [*map(str, self.findings), *(f"{line}." for line in (*self.notes, *self.limitations))]
        columns = ["party", "role", "fingerprint", "entries", "unwitnessed", "ok"]
        return render_result(self.headline, lines, [self.to_frame()[columns]])
