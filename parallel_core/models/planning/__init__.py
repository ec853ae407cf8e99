"""A large job on paper: one rank's step with no memory behind its tensors, its time, and the search for layouts."""
