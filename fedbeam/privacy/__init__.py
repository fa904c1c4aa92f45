"""Differential privacy and secure aggregation: noise, accounting, masks and keys."""
