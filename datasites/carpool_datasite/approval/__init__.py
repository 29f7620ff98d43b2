"""The owner's review of a study, and the decisions on it."""
