"""Proposers of draft tokens that need the device."""
