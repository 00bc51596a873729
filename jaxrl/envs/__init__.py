"""The env suites. This file imports nothing, because worker processes must not start JAX."""
