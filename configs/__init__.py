"""The shipped configs, installed as `jaxdiff.configs`."""
