#!/bin/sh
torchrun commanded.py "$@"
echo "after the training"
sleep 600
