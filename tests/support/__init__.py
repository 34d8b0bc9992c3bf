"""What the tests share: converting and comparing, made-up models and files, and the real runtimes."""
