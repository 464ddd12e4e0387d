"""Family `nonfinite`: from the operands of the op that bore a NaN or Inf to its cause in words."""
