"""What a user gains on their own model: `compare`, and the command that runs it on a pretrained one."""
