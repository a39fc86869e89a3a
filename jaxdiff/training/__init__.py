"""The one trainer: its loop, its compiled step, and what it logs."""
