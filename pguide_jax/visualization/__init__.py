"""Figures of samples, sweeps and diagnostics."""
