"""Measures the ops and whole models beside their peers."""
