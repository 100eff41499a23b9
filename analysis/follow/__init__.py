"""Follows a run folder while its job writes it, with the report's own attribution and episodes."""
