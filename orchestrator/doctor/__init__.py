"""`stallscope doctor`: what each node has, how fast its disk and links are, and what will get in the way."""
