"""Helpers that know nothing about depth."""
