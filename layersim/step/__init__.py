"""One step from request to result, measured or estimated."""
