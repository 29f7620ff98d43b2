"""The trusted side of a worker. It runs in the site's process and never imports torch."""
