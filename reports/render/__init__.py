"""From a document to a terminal, a page or Markdown. Nothing here knows a kind of report."""
