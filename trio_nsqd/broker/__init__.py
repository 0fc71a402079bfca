"""Topics, and the tasks that drive their channels: the turn, the scanner and checkpoints. No sockets, no files."""
