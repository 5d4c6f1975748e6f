"""Starts the job with the probe in its environment, and watches it end."""
