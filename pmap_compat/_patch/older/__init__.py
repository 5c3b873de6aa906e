"""Restoring entries of the table in `pmap_compat._older`."""
