"""One table that says what an operation makes of logits. A front end feeds it a program's operations in order."""
