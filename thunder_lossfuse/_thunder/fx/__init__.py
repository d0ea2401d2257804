"""Keeps losses inside Thunder under `thunderfx`, whose splitter asks no executor."""
