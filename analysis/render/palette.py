"""One colour for each cause, everywhere. They stay apart for colour-blind readers. Most are Paul Tol's."""

COLOURS = {
    "compute": "#88CCEE",
    "disk_io": "#882255",
    "preprocess": "#DDCC77",
    "loader_overhead": "#117733",
    "input_other": "#663333",
    "cpu_contention": "#E69F00",
    "h2d": "#44AA99",
    "network": "#332288",
    "straggler": "#CC6677",
    "cuda_context": "#999933",
    "host": "#AA4499",
    "unexplained": "#DDDDDD",
}
