"""What each kind of report says, as plain sentences and cells. `terminal`, `pages` and `markdown` only lay them out."""
