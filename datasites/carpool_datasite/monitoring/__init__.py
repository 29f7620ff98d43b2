"""The state of a home, for `carpool status` and Prometheus. It names no sensor or device."""
