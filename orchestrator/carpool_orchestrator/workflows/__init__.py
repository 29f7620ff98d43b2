"""The phases of a study: tuning, training and evaluation."""
