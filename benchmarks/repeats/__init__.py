"""How well `repeats: auto` decides, on the times of real trials."""
