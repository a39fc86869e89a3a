"""Array operations whose memory or speed matters."""
