"""From a value to bytes: value -> `Flattened` -> `Layout` -> bytes."""
