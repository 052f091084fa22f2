"""`turnout bench engine`: whole requests through the Python API."""
