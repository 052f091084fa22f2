"""Devices, found or described, and the limits of the host and its container."""
