#!/bin/sh
torchrun commanded.py "$@"
sleep 600
