"""Ray: the embedded head, capacity and placement."""
