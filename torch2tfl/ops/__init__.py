"""The TFL operators, declared once each, and the graph that is made of them."""
