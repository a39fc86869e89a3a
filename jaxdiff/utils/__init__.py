"""Small tools that every layer uses: rows of tokens, random keys, files, locks and limits."""
