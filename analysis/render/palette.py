"""One colour for each cause, everywhere. They come from Paul Tol's schemes for colour-blind readers."""

COLOURS = {
    "compute": "#88CCEE",
    "disk_io": "#882255",
    "preprocess": "#DDCC77",
    "loader_overhead": "#117733",
    "input_other": "#FFAABB",
    "cpu_contention": "#EE7733",
    "h2d": "#44AA99",
    "network": "#332288",
    "straggler": "#CC6677",
    "cuda_context": "#999933",
    "host": "#AA4499",
    "unexplained": "#BBBBBB",
}
