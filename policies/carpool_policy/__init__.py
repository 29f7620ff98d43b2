"""Site policies: schema, evaluator and agreement templates."""
