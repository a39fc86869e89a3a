"""Devices and hosts: the mesh, where arrays go on it, and several processes as one run."""
