"""Results for people to look at: pages and the terminal. It reads files, and needs no JAX."""
