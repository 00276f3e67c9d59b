"""Runs the files in deploy/ under a real dockerd and real kubelets."""
