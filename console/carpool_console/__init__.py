"""The site owner's web UI, built on the same functions as the CLI."""
