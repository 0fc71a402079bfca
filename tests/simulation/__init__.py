"""The real daemon under seeded random clients, admin calls, faults and crashes, judged by a model."""
