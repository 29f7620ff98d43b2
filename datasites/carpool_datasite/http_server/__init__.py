"""What the HTTP APIs of `site serve` share: bind address, TLS, and limits on connections, rate and size."""
