"""The typed report, from which every output format is drawn."""
