"""The private copy of a site's readings: its noise key, ledger, and the plan and construction of each copy."""
