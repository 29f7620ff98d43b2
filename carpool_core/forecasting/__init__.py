"""Input features, training state, baselines and error metrics. Uses numpy, never torch."""
