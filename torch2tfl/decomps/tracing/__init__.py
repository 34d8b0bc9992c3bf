"""Running ordinary tensor code on stand-in tensors, so that it builds a TFL graph. torch's private API is used here."""
