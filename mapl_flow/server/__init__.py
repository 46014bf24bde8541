"""`mapl-flow serve`: teams behind an OpenAI-compatible API, and the web pages. It needs the `serve` extra."""
