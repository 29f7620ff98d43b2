"""`carpool site`: a data owner's commands."""
