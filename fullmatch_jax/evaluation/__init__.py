"""Judging a model: its scores, its calibration and signs of collapse."""
