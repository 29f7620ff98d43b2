"""Model inputs, computed from a site's readings."""
