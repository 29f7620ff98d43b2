"""The data owner's role: store readings, approve studies and train locally."""
