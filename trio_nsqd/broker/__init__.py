"""Topics, channels and consumers. No sockets and no files; every change of state is a plain function."""
