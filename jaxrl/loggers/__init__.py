"""The `Logger` interface, and the built-in loggers that write a run's metrics."""
