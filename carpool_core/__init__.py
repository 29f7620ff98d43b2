"""Code shared by the site, orchestrator and auditor roles."""
