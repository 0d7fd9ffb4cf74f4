"""`onekernel stop`: asks a running job to stop. It sends no signal, which under PBS would kill the job's shell."""

from pathlib import Path

from onekernel.data import storage
from onekernel.engine.signals import STOP_FILE, Stop, stop_text
from onekernel.errors import InputError
from onekernel.outputs.folder import Folder


def stop(path: Path, requeue: bool) -> str:
    if (claim := Folder(path).live_claim()) is None:
        raise InputError(f"No job is running in {path}. Cancel one that is still queued with scancel or qdel.")
    with storage.replacing(path / STOP_FILE) as partial:
        partial.write_text(stop_text(Stop.REQUEUE if requeue else Stop.REQUEST, claim))
    then = "Its job script will continue it." if requeue else "Run or submit it again to resume."
    others = " `add-rows` and `add-property` have no checkpoints, and go on." if Folder(path).model.exists() else ""
    return f"The run in {path} will write a checkpoint after its present step, and stop. {then}{others}"
