"""Typed settings, the layers that they come from, and the origin of each value.

A layer is the set of values from one source. From lowest to highest priority, the sources are the
defaults, profiles, config files, environment variables and flags.
"""
