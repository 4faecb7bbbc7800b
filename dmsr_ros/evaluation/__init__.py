"""`dmsr evaluate` and `dmsr benchmark`: metrics, baselines and the report."""
