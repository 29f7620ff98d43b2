"""Inference of the header, the layout and each column's role."""
