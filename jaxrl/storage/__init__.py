"""The files of a run's folder, their versions and their migrations."""
