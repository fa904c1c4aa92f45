"""The work of each verb as plain functions, with storage and without Beam."""
