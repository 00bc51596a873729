"""Makes plots, reports, videos and datasets from runs."""
