"""What is wrong, and why: tables of pure functions from an op's operands to a `Fault`.

A check never prints, raises, runs the op or changes an argument. The engine adds the source line,
the module and the origin.
"""
