"""One router per console page. Routes parse input and render results; the site makes the decisions."""
