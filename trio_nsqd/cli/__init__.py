"""The `trio-nsqd` command."""
