"""A site's side of one study's protocol."""
