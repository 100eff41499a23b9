"""Turns a report or a comparison into text, Markdown, HTML, JSON or CSV. Nothing here measures or judges."""
