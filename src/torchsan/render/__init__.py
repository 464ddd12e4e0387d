"""Findings as people read them: terminal, Markdown and HTML. Nothing here needs torch."""
