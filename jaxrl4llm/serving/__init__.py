"""OpenAI's chat completions over HTTP, for `serve` and for agents that are being trained."""
