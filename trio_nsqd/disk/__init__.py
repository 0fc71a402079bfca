"""The data folder as files: the real one, the threads that wait on it, and whether it can take more."""
