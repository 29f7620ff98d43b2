"""A site's side of each query: preconditions, contribution and result."""
