"""The Syft adapter's public classes. Importing this module imports Syft."""

from carpool_core.syft_adapter import patches  # noqa: F401  (must be the first to import Syft)
from carpool_core.syft_adapter.orchestrator_endpoint import JobResult, OrchestratorEndpoint, SyftDatasetListing
from carpool_core.syft_adapter.site_endpoint import SiteEndpoint, SyftJob

__all__ = ["JobResult", "OrchestratorEndpoint", "SiteEndpoint", "SyftDatasetListing", "SyftJob"]
