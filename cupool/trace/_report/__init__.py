"""Summarises a trace, and shows the summary as text, as a page or as an export."""
