"""`make bench` runs the benchmarks that take a few minutes; `make bench ONLY=scale` selects by name."""

import subprocess
import sys

DEFAULT_BENCHMARKS = (
    "round",
    "commands",
    "readings",
    "privacy",
    "audit",
    "devices",
    "forecast",
    "api",
    "console",
    "large_site",
)

for name in sys.argv[1:] or DEFAULT_BENCHMARKS:
    print(f"\n== {name}", flush=True)
    if exit_code := subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
        sys.exit(exit_code)
