"""The reverse process: one driver, and a file for each sampler."""
