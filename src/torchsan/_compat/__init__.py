"""Every use of a private torch API, and nothing else.

Names are looked up when a feature is installed. On a torch that lacks one, the lookup fails, and
the engine says that the feature is off.
"""
