"""The class `Site`: serving, requests and results."""

import pandas as pd

from carpool.event_loop import AnyPath, run_sync, to_path
from carpool.frames import ERROR_COLUMNS, build_frame
from carpool.progress import print_note
from carpool.results import Review
from carpool.site.data import SiteData
from carpool.site.models import SiteModels
from carpool.site.server import SiteServer
from carpool_datasite import study_records
from carpool_datasite.approval import decisions
from carpool_datasite.approval.review import build_review
from carpool_datasite.home import SiteHome
from carpool_datasite.http_server.bind_address import BindAddress
from carpool_datasite.models.builder import wait_for_model
from carpool_datasite.models.results import is_model_pending, load_test_errors
from carpool_datasite.study_store import SiteStudyStore


class Site(SiteData, SiteModels):
    """A site's home.

    `digest` and `study` take a study's name or a prefix of its digest. A decision's `reason` is sent to the
    orchestrator; `by` and `comment` are only logged.
    """

    def serve(
        self,
        *,
        intake: int | str | None = None,
        api: int | str | None = None,
        tls_cert: AnyPath | None = None,
        tls_key: AnyPath | None = None,
        timeout: float = 60,
    ) -> SiteServer:
        """Take requests, train and forecast on a background thread. Return once the site is connected.

        `intake` (for devices) and `api` are `[ADDRESS:]PORT`. Raise CarpoolError if the site is served already,
        or does not reach its relay in `timeout` seconds.
        """
        certificate, key = (to_path(path) if path else None for path in (tls_cert, tls_key))
        intake_address = None if intake is None else BindAddress.parse(str(intake), certificate, key)
        api_address = None if api is None else BindAddress.parse(str(api), certificate, key, option="--api")
        return SiteServer(self.home, intake_address, api_address, timeout)

    def list_requests(self, *, include_answered: bool = False) -> pd.DataFrame:
        """Return a row for each study that waits for a decision, oldest first. Requests arrive only while serving."""
        site = SiteHome(self.home)
        stores = study_records.list_request_stores(site, include_answered=include_answered)
        if not site.wakeup_pipe.has_listener():
            print_note(f"{self.name} is not serving, so no new request arrives.")
        columns = ["digest", "name", "orchestrator", "received", "status", "user", "by", "comment"]
        frame = build_frame((study_records.build_request_record(site, store) for store in stores), columns)
        return frame.assign(received=pd.to_datetime(frame["received"], utc=True))

    def review_request(self, digest: str) -> Review:
        """Return who asks for what, what the policy says of it, and the code."""
        site = SiteHome(self.home)
        return Review(**vars(build_review(site, site.find_study_store(digest))))

    def approve_request(self, digest: str, *, by: str = "", comment: str = "") -> None:
        """Sign a grant for the study. Raise CarpoolError if the policy does not allow it."""
        site = SiteHome(self.home)
        store = site.get_study_store(decisions.approve_study(site, digest, by=by, comment=comment).study)
        if problem := study_records.find_data_problem(site, store):
            print_note(f"{store} is approved, but cannot run here as things are: {problem}.")

    def deny_request(self, digest: str, reason: str = "", *, by: str = "", comment: str = "") -> None:
        """Refuse a request."""
        decisions.deny_study(SiteHome(self.home), digest, reason, by=by, comment=comment)

    def revoke_study(self, study: str, reason: str = "", *, by: str = "", comment: str = "") -> None:
        """Revoke a grant. The study's code stops running here, for this site's forecasts too."""
        decisions.revoke_study(SiteHome(self.home), study, reason, by=by, comment=comment)

    def list_results(self, study: str | None = None) -> pd.DataFrame:
        """Return a row for `study` or each granted study, with the keys of `site results --json`."""
        return pd.DataFrame(map(study_records.build_results_record, self._wait_for_models(study)))

    def list_test_errors(self, study: str | None = None) -> pd.DataFrame:
        """Return a row for each study and `model`, baselines included, with its errors on the true readings."""
        records = (
            {"digest": store.digest, "name": store.request.name, "model": model, **dict(metrics)}
            for store in self._wait_for_models(study)
            for model, metrics in load_test_errors(store).items()
        )
        return build_frame(records, ["digest", "name", "model", *ERROR_COLUMNS])

    def _wait_for_models(self, study: str | None) -> list[SiteStudyStore]:
        site = SiteHome(self.home)
        stores = study_records.list_result_stores(site, study)
        for store in filter(is_model_pending, stores):
            print_note(f"Waiting for this site's model of {store} to be built.")
            run_sync(wait_for_model(site, store))
        return stores
