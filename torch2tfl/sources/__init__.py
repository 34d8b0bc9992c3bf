"""What a MODEL argument, --input, --dim, --weights and --model-arg mean.

`arguments` reads the text of them without torch, so that a typing mistake is answered at once. `loading` does the rest.
"""
