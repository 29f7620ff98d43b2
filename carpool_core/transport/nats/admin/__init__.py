"""Administration of the NATS server, behind `carpool relay`."""
