"""GPUs: LiteRT's accelerator, and the classic delegate."""
