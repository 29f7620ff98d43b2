"""Obtaining one secure sum from the sites."""
