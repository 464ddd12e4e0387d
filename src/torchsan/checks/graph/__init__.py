"""Family `graph`: what makes a graph malformed, whichever library holds it."""
