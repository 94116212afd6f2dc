"""One module per engine, each run in a process of its own by `python -m bench.workers`.

A worker runs in its peer's environment, so it imports only this package and that peer.
"""
