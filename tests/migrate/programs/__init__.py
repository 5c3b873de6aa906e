"""Programs written for the legacy pmap, which `journeys.py` takes off it."""
