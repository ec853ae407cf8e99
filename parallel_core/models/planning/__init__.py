"""A training step of one rank of a large job, in one process and with no memory behind its tensors."""
