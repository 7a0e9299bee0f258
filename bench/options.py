"""The command-line options, which ``python -m bench`` and pytest both take."""

OPTIONS = {
    "--quick": {"action": "store_true", "help": "shrink every size to a smoke test"},
    "--time-limit": {
        "type": float,
        "default": 600,
        "help": "seconds after which a peer is stopped and reported (default 600)",
    },
    "--peers": {"default": "", "help": "accuracy: the peers to run, comma-separated, or 'none'"},
    "--refresh": {"action": "store_true", "help": "accuracy: run peers whose results are saved"},
    "--hdf5-rows": {
        "type": int,
        "default": 10_000_000,
        "help": "streams: rows of the HDF5 job (default 10000000)",
    },
    "--emulated": {
        "action": "store_true",
        "help": "gpu: a quick run on the tests' stand-in for CuPy, which reports no times",
    },
}
