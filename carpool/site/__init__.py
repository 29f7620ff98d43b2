"""The owner's API: `carpool site` from Python."""
