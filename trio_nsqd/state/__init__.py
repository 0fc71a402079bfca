"""The state database: what each checkpoint stores, in SQLite."""
