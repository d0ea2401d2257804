"""Tools for reading and writing Thunder's traces."""
