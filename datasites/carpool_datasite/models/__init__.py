"""A site's own models, built from the true readings. Nothing here is read by code that answers another party."""
