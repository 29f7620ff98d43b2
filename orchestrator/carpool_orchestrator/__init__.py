"""The coordinating role: submit studies and aggregate encrypted updates."""
