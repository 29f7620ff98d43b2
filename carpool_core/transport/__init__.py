"""Authenticated, encrypted messages between parties, and the relays that carry them."""
