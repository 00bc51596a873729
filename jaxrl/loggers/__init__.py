"""Where the metrics, evaluations and episodes of a run are written."""
