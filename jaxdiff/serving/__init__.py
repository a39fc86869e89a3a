"""A model at work for many callers: behind a web server, or in the terminal's chat."""
