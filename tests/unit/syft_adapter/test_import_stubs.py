import subprocess
import sys

SCRIPT = """
import sys
import carpool_core.syft_adapter.loader

assert not [name for name in sys.modules if name.startswith(("IPython", "googleapiclient", "httplib2"))]
from googleapiclient.errors import HttpError
from IPython.display import HTML

assert (HttpError.__module__, HTML("<b>").data) == ("googleapiclient.errors", "<b>")
"""


def test_stubs_are_used_for_the_syft_import_and_removed_afterwards():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
