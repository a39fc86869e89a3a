"""From weights to text: what a model is made of, and the batching of its requests."""
