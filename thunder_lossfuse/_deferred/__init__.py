"""The eager front end: a head returns a stand-in for its logits, which feeds each operation on it to the table."""
