"""Runs a model's vision tower, and hands its features to the steps that need them."""
