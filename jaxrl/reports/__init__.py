"""What people look at and pass on: plots, videos and datasets."""
