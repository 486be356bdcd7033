"""From bytes to a value: bytes -> `Message` -> `ReadPlan` -> value."""
