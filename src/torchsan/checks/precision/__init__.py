"""Values that a dtype cannot hold: what counts as one, and the words for it."""
