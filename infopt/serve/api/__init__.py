"""OpenAI's API over a model. Only `app`, `metrics` and `server` need the extra `serve`."""
