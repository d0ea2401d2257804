"""The front end for TRL's trainers, which skip a model's head and run a chunked one of their own."""
