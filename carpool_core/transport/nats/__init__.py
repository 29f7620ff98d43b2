"""The relay between machines: a NATS server with JetStream."""
