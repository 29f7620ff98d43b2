"""Every kind of audit log entry, defined once for the writers and the auditor.

Kinds and field keys are a stored format. Sensors and devices appear only as pseudonyms.
"""

# ruff: noqa: F403
from carpool_core.identity.audit_events.api import *
from carpool_core.identity.audit_events.base import *
from carpool_core.identity.audit_events.data import *
from carpool_core.identity.audit_events.decisions import *
from carpool_core.identity.audit_events.models import *
from carpool_core.identity.audit_events.orchestrator import *
from carpool_core.identity.audit_events.party import *
from carpool_core.identity.audit_events.privacy import *
from carpool_core.identity.audit_events.protocol import *
from carpool_core.identity.audit_events.sharing import *
