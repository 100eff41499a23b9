import time

PAUSE_S = 0.01


def pause():
    time.sleep(PAUSE_S)
