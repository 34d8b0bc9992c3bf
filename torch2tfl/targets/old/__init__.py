"""The CPU runtime of old apps: TensorFlow Lite 2.14."""
