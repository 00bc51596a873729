"""Makes plots, videos and datasets from runs."""
