"""What every family builds on: events, op rules, the op log, tags and the reporter."""
