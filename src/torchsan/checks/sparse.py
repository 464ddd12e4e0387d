"""Family `graph`: the indices of a sparse tensor, checked as it is built."""
