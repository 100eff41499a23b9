width: 8
