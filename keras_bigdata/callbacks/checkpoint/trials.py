"""Telling KerasTuner's trials apart, since all of them are given copies of one Checkpoint."""

import secrets
import traceback
from pathlib import Path
from typing import Any

# It lies among the tuner's own files, so a search that overwrites those does not resume the old one's trials.
_TOKEN_FILE = "keras_bigdata_checkpoint.txt"


def trial_folder() -> Path:
    """A relative path for the trial and execution that are running on this thread; "." outside a search."""
    names: dict[str, Any] = {}
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith("keras_tuner.") and "trial" in frame.f_locals:
            names = {**frame.f_locals, **names}
    if not names:
        return Path()
    number = names["trial"].trial_id
    name, home = f"trial_{number}", Path(names["self"].get_trial_dir(number))
    # The tuner's directory may be a URL.
    if home.is_dir():
        if not (token := home / _TOKEN_FILE).exists():
            token.write_text(secrets.token_hex(4))
        name += f"_{token.read_text()}"
    return Path(name, f"execution_{names.get('execution', 0)}")
