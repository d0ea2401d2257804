"""What the package needs to know of its dependencies: the supported versions, and the private names of torch."""
