"""Pictures of what an encoder has learned, as matplotlib figures."""
