"""However pytest is started, the programs that it runs keep out of the user's cache."""

import os
from pathlib import Path

_program = Path(os.environ.get("WAVESMITH_PROGRAM", Path(__file__).parent / "build/wavesmith"))
os.environ["WAVESMITH_CACHE_DIR"] = str(_program.resolve().parent / "tests/cache")
os.environ.pop("WAVESMITH_CACHE_MB", None)
