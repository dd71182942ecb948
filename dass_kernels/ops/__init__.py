"""One file per op: its checks, its registration with torch and its autograd."""
