"""Whether the settings that impose a latency or a slow disk do what the same fault does from outside."""
