"""Whole jobs, one for each verb. `fedbeam` exports them."""
