"""Lightning's `callbacks_factory` entry point, which every Trainer calls."""

import fkat_core


def automatic_callbacks() -> list[object]:
    if not (fkat_core.opted_in() or fkat_core.current_run()):
        return []
    from fkat_lightning._callback import FkatCallback

    callback = FkatCallback()
    callback._is_automatic = True
    return [callback]
