"""The relay on one machine: a shared directory."""
