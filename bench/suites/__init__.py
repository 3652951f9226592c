"""Suites: TOML files of settings, with a section per profile."""
