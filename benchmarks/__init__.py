"""jaxdiff against PyTorch, in one run: python -m benchmarks.run --help"""
